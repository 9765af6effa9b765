import json
import threading

import pytest

from labkit import Engine


def ask(server, prompt="hi", engine=None, **settings):
    return Engine("m", base_url=server.url, **engine or {}).generate([prompt], **settings)[0][0]


def test_requests_run_concurrently_and_keep_their_order(server):
    meeting = threading.Barrier(4, timeout=20)
    server.respond = lambda body: (meeting.wait(), body["messages"][0]["content"])[1]
    replies = Engine("m", base_url=server.url, concurrency=4).generate(list("hgfedcba"))
    assert [reply.text for [reply] in replies] == list("hgfedcba")


def test_each_sample_gets_its_own_seed_from_a_server_that_ignores_n(server):
    server.respond = lambda body: str(body["seed"])
    [group] = Engine("m", base_url=server.url).generate(["a"], n=5, temperature=1)
    assert len({reply.text for reply in group}) == 5


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_passing_faults_are_retried(server, status):
    server.respond = lambda _: (status, {}, {"retry-after-ms": 1}) if len(server.requests) < 3 else "done"
    assert ask(server).text == "done"


@pytest.mark.parametrize(
    "fault",
    [
        (400, {"error": {"message": "prompt and max_tokens exceed the context"}}, {}),
        (503, {}, {"retry-after-ms": 1}),
        (200, b"<html>gateway</html>", {}),
        (200, {"error": {"message": "rate limited"}}, {}),
        (200, {"choices": []}, {}),
        (200, {"choices": [{"message": {"content": None}, "finish_reason": None}]}, {}),
    ],
)
def test_a_failure_fails_alone_and_is_never_cached(server, fault):
    server.respond = lambda body: fault if body["messages"][0]["content"] == "bad" else "fine"
    engine = Engine("m", base_url=server.url, retries=1)
    assert [reply.status for [reply] in engine.generate(["good", "bad"])] == ["ok", "error"]
    server.respond = lambda _: "recovered"
    assert [reply.text for [reply] in engine.generate(["good", "bad"])] == ["fine", "recovered"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": "4", "reasoning": "2+2"},
        {"content": "4", "reasoning_content": "2+2"},
        {"content": "<think>2+2</think>\n4"},
        {"content": "2+2</think>4"},
    ],
)
def test_reasoning_is_found_wherever_the_server_puts_it(server, message):
    server.respond = lambda _: server.completion(**message)
    reply = ask(server)
    assert (reply.reasoning, reply.text) == ("2+2", "4")


def test_reasoning_that_uses_up_the_budget_is_truncated(server):
    server.respond = lambda _: server.completion(None, "length", reasoning="hmm")
    reply = ask(server)
    assert (reply.text, reply.reasoning, reply.status) == ("", "hmm", "truncated")


def test_logprobs_are_read_and_a_kept_stop_string_is_removed(server):
    body = server.completion("a. b")
    body["choices"][0]["logprobs"] = {"content": [{"token": "a", "logprob": -0.5}]}
    server.respond = lambda _: body
    reply = ask(server, stop=".")
    assert (reply.text, reply.logprobs) == ("a", [-0.5])


def test_fields_that_a_server_refuses_are_dropped(server):
    def strict(body):
        for field in {"generation_config", "logprobs", "max_tokens"} & body.keys():
            return 400, {"error": {"message": f"Unsupported parameter: '{field}'"}}, {}
        return str(body["max_completion_tokens"])

    server.respond = strict
    assert ask(server, temperature=1, max_tokens=7).text == "7"


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('{"choice": "no"}', "no"),
        ("No.", "no"),
        ("**No way**, sorry", "no way"),
        ("It is not yes", ""),
        ("yes or no", ""),
        ("maybe", ""),
    ],
)
def test_a_choice_is_read_or_the_reply_is_an_error(server, written, text):
    server.respond = lambda _: written
    reply = ask(server, choices=["yes", "no", "no way"])
    assert (reply.text, reply.status) == (text, "ok" if text else "error")
    assert '"enum": ["yes", "no", "no way"]' in json.dumps(server.requests[0]["response_format"])


@pytest.mark.parametrize("status", [200, 401])
def test_the_key_reaches_the_server_and_nothing_else(server, monkeypatch, tmp_path, caplog, status):
    monkeypatch.setenv("MY_KEY", key := "sk-very-secret-123")
    server.respond = lambda _: (status, server.completion(f"your key is {key}"), {})
    reply = ask(server, engine={"api_key_env": "MY_KEY", "cache": tmp_path})
    assert server.headers[0]["Authorization"] == f"Bearer {key}"
    assert key not in repr(reply) + caplog.text
    assert key.encode() not in (tmp_path / "cache.sqlite").read_bytes()


def test_openais_key_goes_to_no_other_host_unasked(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret-123")
    ask(server)
    assert "secret" not in server.headers[0]["Authorization"]


@pytest.mark.parametrize("owner", ["vllm", "other"])
def test_only_vllm_is_sent_its_own_constraint(server, owner):
    server.files["/v1/models"] = json.dumps({"data": [{"id": "m", "owned_by": owner}]}).encode()
    server.respond = lambda _: "yes"
    assert ask(server, choices=["yes", "no"]).text == "yes"
    sent = server.requests[0].keys() & {"structured_outputs", "response_format"}
    assert sent == {"structured_outputs" if owner == "vllm" else "response_format"}


def test_retries_stop_while_a_server_is_down_and_return_with_it(server):
    def hang_up(_):
        raise ConnectionAbortedError

    server.respond, server.handle_error = hang_up, lambda *_: None
    engine = Engine("m", base_url=server.url, concurrency=1, retries=1)
    assert {reply.status for [reply] in engine.generate(list("abcdefghijkl"))} == {"error"}
    assert len(server.requests) == 4 * 2 + 8
    server.respond = lambda _: (503, {}, {"retry-after-ms": 1}) if len(server.requests) == 18 else "up"
    assert [engine.generate([prompt])[0][0].text for prompt in "ab"] == ["up", "up"]
