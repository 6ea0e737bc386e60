"""Runs a tool loop in each agent library, with its default settings. `benchmarks.agent_clients` starts it.

Its arguments are those of `main`. The gateway's address and key are in the libraries' own variables.
"""

import asyncio
import sys
from importlib.metadata import version

import agents
import anthropic
import pydantic_ai
from pydantic import BaseModel

asked: list[str] = []


class Forecast(BaseModel):
    rain: bool


def weather(city: str) -> str:
    """Tell the weather in a city.

    Args:
        city: The city's name.
    """
    asked.append(city)
    return "It is raining."


async def with_openai_agents(model: str, prompt: str, streams: bool) -> object:
    agent = agents.Agent(
        "forecaster", model=model, tools=[agents.function_tool(weather)], output_type=Forecast
    )
    if not streams:
        return (await agents.Runner.run(agent, prompt)).final_output
    run = agents.Runner.run_streamed(agent, prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def with_pydantic_ai(model: str, prompt: str, streams: bool) -> object:
    agent = pydantic_ai.Agent(model, tools=[weather], output_type=Forecast)
    if not streams:
        return (await agent.run(prompt)).output
    async with agent.run_stream(prompt) as run:
        return await run.get_output()


def with_anthropic(model: str, prompt: str) -> object:
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=model,
        max_tokens=1024,
        tools=[anthropic.beta_tool(weather)],
        messages=[{"role": "user", "content": prompt}],
        output_format=Forecast,
        stream=True,
    )
    return [stream.get_final_message() for stream in runner][-1].parsed_output


def check(name: str, output: object) -> None:
    print(f"{name}: called weather for {asked}, and gave {output!r}", flush=True)
    if not asked or not isinstance(output, Forecast):
        sys.exit(f"{name} did not finish its loop")
    asked.clear()


async def main(model: str, answers_in_text: str, answers_in_a_call: str) -> None:
    print({name: version(name) for name in ("openai", "openai-agents", "pydantic-ai-slim", "anthropic")})
    for streams in (False, True):
        check(f"openai-agents, {streams=}", await with_openai_agents(model, answers_in_text, streams))
        for api in ("openai", "anthropic"):
            output = await with_pydantic_ai(f"{api}:{model}", answers_in_a_call, streams)
            check(f"pydantic-ai on {api}, {streams=}", output)
    check("anthropic, streamed", with_anthropic(model, answers_in_text))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
