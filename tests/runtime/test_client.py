"""The messages that pass between a server and the runtime."""

import json
from dataclasses import asdict
from queue import SimpleQueue

import pytest

from specc.runtime import Model, SpeccError
from specc.runtime.client import RuntimeClient
from specc.runtime.options import Options
from specc.runtime.scheduling.messages import GenerationRequest, Queued
from support.bundles import open_service, with_text
from support.services.serving import PATIENCE, Gate, assert_every_page_is_free_or_cached, wait_until


def submit(client, prompts, n=1, **given):
    """Returns the request, and a function that waits for its next message."""
    options, messages = Options(**given), SimpleQueue()
    request = GenerationRequest(client.encode(prompts, options), options, n)
    client.submit(request, messages.put)
    return request, lambda: messages.get(timeout=PATIENCE)


def updates_of(request, receive):
    assert receive() == Queued()
    updates = []
    while sum(update.result is not None for update in updates) < request.answers:
        updates.append(receive())
    return updates


@pytest.mark.parametrize("place", range(1, 30, 4))
def test_updates_join_to_the_result_when_a_stop_string_cuts_it(bundle, place):
    service = open_service(bundle)[0]
    text = Model(service).generate("Hello", max_tokens=60).text
    options = {"stop": [text[place : place + 3], text[0] + "\0"], "logprobs": 1, "tree": "1,1"}
    updates = updates_of(*submit(RuntimeClient(service), ["Hello"], **options))
    result = updates[-1].result
    assert result.finish_reason == "stop"
    assert [token for update in updates for token in update.token_ids] == result.token_ids
    assert [entry for update in updates for entry in update.logprobs] == result.logprobs


def test_every_message_is_plain_data_and_names_its_answer(bundle):
    service, options = open_service(bundle)[0], {"max_tokens": 6, "temperature": 1, "logprobs": 1}
    client = RuntimeClient(service)
    before = client.counts()
    request, receive = submit(client, ["a", "b"], n=2, seed=-1, **options)
    updates = updates_of(request, receive)
    assert json.dumps([*map(asdict, [request, *updates, before])])
    assert before.steps == 0 < client.counts().steps

    answers = {update.index: update.result.token_ids for update in updates if update.result}
    assert [answers[index] for index in range(4)] == [
        Model(service).generate(prompt, seed=seed, **options).token_ids
        for prompt in "ab"
        for seed in (-1, 0)
    ]


def test_a_bad_grammar_is_refused_in_place_of_being_queued(bundle, tmp_path):
    bundle = with_text(bundle, tmp_path / "bundle", stop_token_ids=[257])
    _, receive = submit(RuntimeClient(open_service(bundle)[0]), ["a"], regex="(")
    assert isinstance(error := receive(), SpeccError) and "regex" in str(error)


def test_a_request_is_aborted_by_its_id_and_then_forgotten(bundle):
    service, scheduler = open_service(bundle)
    client, gate = RuntimeClient(service), Gate(scheduler.target)
    gate.shut()
    request, _ = submit(client, ["a"], tree="off", ignore_eos=True)
    gate.wait_until_held()
    client.abort(request.id)
    gate.allow()
    wait_until(lambda: not client._tickets)
    client.abort(request.id)
    assert len(gate.batches) == 1
    assert_every_page_is_free_or_cached(scheduler)
