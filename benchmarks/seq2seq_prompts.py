"""Prompts for an instruction-tuned encoder-decoder, whose lengths and answers' lengths both vary."""

import random

_TEXT = """\
The town council voted on Tuesday to restore the old water mill on the river. The mill has stood empty since a
flood broke its wheel. The work will cost about two million pounds and take three years. Engineers plan to
rebuild the wheel in oak and to fit a small turbine. Some residents said that the money would be better spent
on the school. The mayor answered that most of the cost would be met by a national grant. A local baker has
already asked to buy the flour. Heavy snow closed the mountain road for the third time this winter. Drivers
were told to stay at home unless their journey was urgent. Two buses waited all night at a farm, where the
owner gave the passengers soup and blankets. The road is expected to open again on Friday morning. Scientists
have found a new kind of frog in the forests of the south. The animal is no larger than a coin and sings only
after rain. The team spent four years recording its call before they saw one. They warn that logging could
destroy its home within a decade. The city library will stay open until midnight during the summer exams.
Students had complained that they had nowhere quiet to work. The director said that extra staff had been hired
and that coffee would be allowed on the ground floor. The football club has signed a young goalkeeper from a
team in the second division. She saved three penalties in last season's cup final. Her coach called her the
calmest player that he had ever trained. Prices rose more slowly last month, mainly because fuel became
cheaper. Food still costs far more than it did a year ago. The central bank is expected to leave interest
rates unchanged when it meets next week. A painting that hung for sixty years in a village kitchen has been
sold for a record sum. The family had believed that it was a copy. The buyer has promised to lend it to a
museum. Doctors say that a short walk after each meal can lower the risk of heart disease. The study followed
nine thousand adults for twelve years. Its authors add that sleep and diet matter just as much."""
_SENTENCES = [f"{sentence.strip()}." for sentence in " ".join(_TEXT.split()).split(".")[:-1]]
# Each task comes with the median number of sentences in its text.
_TASKS = {
    "Translate English to German: {}": 2,
    "Translate English to French: {}": 2,
    "Summarize: {}": 10,
    "{} What is this text about?": 5,
    "Is this news good or bad? {}": 2,
}


def mixed_prompts(count: int, seed: int) -> list[str]:
    """Distinct prompts, with equal shares of the tasks, and log-normal numbers of sentences."""
    generator, prompts = random.Random(seed), dict[str, None]()
    while len(prompts) < count:
        task, median = generator.choice(list(_TASKS.items()))
        length = min(len(_SENTENCES), max(1, round(median * generator.lognormvariate(0, 0.6))))
        first, *later = generator.sample(range(len(_SENTENCES)), length)
        prompts[task.format(" ".join(_SENTENCES[number] for number in [first, *sorted(later)]))] = None
    return list(prompts)
