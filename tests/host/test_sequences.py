"""A bundle with state, whose requests belong to sequences or bring the state along."""

import json
import time

import pytest

from app.host.endpoint import Endpoint, Manifest
from app.host.limits import Refusal, RunOptions
from app.host.messages import Parameters
from app.host.sequences import Sequences
from tests.host.hosting import LIMITS, tensor
from tests.support.graphs import parse
from tests.support.running import bundle

START, END = {"sequence_start": True}, {"sequence_end": True}


@pytest.fixture(scope="module")
def summing():
    text = """(float[n] x, float[p] past) => (float total, int64[1, k] nz, float[q] present) {
        present = Concat<axis = 0>(past, x)  total = ReduceSum<keepdims = 0>(present)  nz = NonZero(x)
    }"""
    with bundle(parse(text), state={"past": "present"}, require={"max_memory_bytes": 1 << 20}) as out:
        yield out


@pytest.fixture
def step(summing):
    endpoint = Endpoint("model", summing, Manifest.model_validate_json((summing / "manifest.json").read_text()), LIMITS)

    def step(id, x, *more, terminate=False, **parameters):
        request = {"inputs": [tensor("x", "FP32", x), *more], "parameters": {"sequence_id": id, **parameters}}
        answer = endpoint.infer({}, json.dumps(request).encode(), RunOptions(terminate))
        outputs = json.loads(b"".join(answer.pieces))["outputs"]
        return outputs[-1]["data"] if more else outputs[0]["data"][0]

    return step


def refused(status, message, step, *arguments, **parameters):
    with pytest.raises(Refusal, match=message) as caught:
        step(*arguments, **parameters)
    assert caught.value.status == status


def test_sequences_keep_their_own_state_until_they_end(step):
    assert [step(7, [1], **START), step("7", [10], **START), step(7, [2, 3]), step("7", [20])] == [1, 10, 6, 30]
    refused(429, "--max-sequences", step, 8, [1], **START)
    assert [step(7, [4], **START), step(7, [1], **END), step(8, [2], **START, **END)] == [4, 5, 2]
    refused(400, "There is no sequence 7", step, 7, [1])


def test_a_failed_step_leaves_its_sequence_or_says_that_it_ended(step):
    step(1, [1], **START)
    refused(400, "must have shape", step, 1, [[1]], **END)
    refused(413, r"`max_memory_bytes`\. See the server's --max-memory-bytes", step, 1, [0] * 300_000)
    refused(504, "--max-run-seconds", step, 1, [1], terminate=True)
    assert step(1, [1]) == 2
    refused(413, "This has ended the sequence", step, 1, [1] * 17)
    refused(400, "There is no sequence 1", step, 1, [1])


def test_a_request_has_a_sequence_or_the_state(step):
    past = tensor("past", "FP32", [1, 2])
    assert step(0, [3], past) == [1, 2, 3]
    refused(400, "The model has state", step, 0, [3])
    refused(400, "The model has state", step, 1, [3], past, **START)


def test_a_sequence_takes_one_request_at_a_time_and_expires_only_when_idle(monkeypatch):
    sequences, now = Sequences(object, LIMITS), time.monotonic()

    def use(id):
        with sequences.session(Parameters(sequence_id=id)):
            pass

    with sequences.session(Parameters(sequence_id=1, **START)):
        with sequences.session(Parameters(sequence_id=2, **START)):
            pass
        monkeypatch.setattr(time, "monotonic", lambda: now + 150)
        refused(409, "in another request", use, 1)
        refused(400, "idle for 100 seconds", use, 2)
    use(1)
