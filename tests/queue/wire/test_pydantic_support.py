import math
import subprocess
import sys
from typing import Annotated

import msgspec
import numpy as np
import pytest
from fastapi import Body, FastAPI
from fastapi.testclient import TestClient
from pydantic import BaseModel, TypeAdapter, ValidationError

from tailrace import Logprobs, Output, Request, Result, Sampling, StructuredOutputs
from tailrace.wire.messages import Failure, Usage


class Order(BaseModel):
    request: Request
    fallback: Sampling = Sampling(max_tokens=8)
    results: list[Result] = []


def test_structs_are_fields_with_their_defaults():
    sampling = {"logit_bias": {"5": 1}, "structured_outputs": {"regex": "a+"}}
    order = Order.model_validate({"request": {"prompt": "a", "sampling": sampling}, "results": [{}, {}]})
    assert order.request == Request(
        prompt="a", sampling=Sampling(logit_bias={5: 1.0}, structured_outputs=StructuredOutputs(regex="a+"))
    )
    assert (order.fallback, order.results) == (Sampling(max_tokens=8), [Result(), Result()])
    assert order.results[0].outputs is not order.results[1].outputs
    assert Order.model_validate_json(order.model_dump_json()) == order
    assert Order.model_validate(order.model_dump()) == order


def test_an_instance_is_taken_as_it_is_and_defaults_can_be_left_out():
    request = Request(prompt="a", sampling=Sampling(seed=1))
    order = Order(request=request)
    assert order.request is request
    assert order.model_dump(exclude_defaults=True) == {"request": {"prompt": "a", "sampling": {"seed": 1}}}


@pytest.mark.parametrize(
    ("request_fields", "place"),
    [
        ({"colour": 1}, ("colour",)),
        ({"sampling": {"max_tokens": "many"}}, ("sampling", "max_tokens")),
        ({"output": "all"}, ("output",)),
        ({"prompt_embeds": ["float32", [2], "AAAAAA=="]}, ()),
    ],
)
def test_a_fault_is_located(request_fields, place):
    with pytest.raises(ValidationError) as raised:
        Order(request=request_fields)
    assert [error["loc"] for error in raised.value.errors()] == [("request", *place)]


def test_a_result_survives_json_as_on_the_wire():
    logprobs = Logprobs([0], [1], [7], [-math.inf], [3], ["a"])
    result = Result(
        outputs=[Output(token_ids=[7], logprobs=logprobs, cumulative_logprob=-math.inf)],
        usage=Usage(prompt_tokens=2),
        error=Failure("failed", "why"),
        token_matrix=np.array([[7, -1]], np.int32),
    )
    adapter = TypeAdapter(Result)
    copy = adapter.validate_json(adapter.dump_json(result))
    assert (copy.usage, copy.error, copy.token_matrix.tolist()) == (result.usage, result.error, [[7, -1]])
    assert copy.outputs[0].logprobs[0][7].logprob == copy.outputs[0].cumulative_logprob == -9999
    assert adapter.validate_python({"a_later_field": 1}) == Result()


def test_fastapi_takes_returns_and_describes_them():
    app = FastAPI()

    @app.post("/bare")
    def bare(request: Annotated[Request, Body()]) -> Result:
        return Result(outputs=[Output(text=request.prompt * request.sampling.n)])

    @app.post("/nested")
    def nested(order: Order) -> Sampling:
        return order.fallback

    http = TestClient(app)
    assert http.post("/bare", json={"prompt": "a", "sampling": {"n": 2}}).json()["outputs"][0]["text"] == "aa"
    assert http.post("/nested", json={"request": {}}).json()["max_tokens"] == 8
    refusal = http.post("/bare", json={"sampling": {"n": []}})
    assert (refusal.status_code, refusal.json()["detail"][0]["loc"]) == (422, ["body", "sampling", "n"])

    page = http.get("/openapi.json").json()
    schemas = page["components"]["schemas"]
    for struct in (Request, Sampling, Result, Output, Logprobs):
        fields = [field.name for field in msgspec.structs.fields(struct)]
        assert list(schemas[struct.__name__]["properties"]) == fields
    assert schemas["Result"]["properties"]["finished"]["default"] is False
    assert schemas["Order"]["properties"]["fallback"]["default"]["max_tokens"] == 8
    body = page["paths"]["/bare"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert body["$ref"] == "#/components/schemas/Request"


def test_the_package_and_the_batch_command_need_neither_pydantic_nor_torch():
    code = (
        "import sys, tailrace.cli.batch; tailrace.Client; "
        "print({'pydantic', 'pydantic_core', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100) == "set()\n"
