import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import SpeccError
from specc.tools.bench.decoding import sample_tasks
from specc.tools.prompts.files import PromptLine, read_prompts


@given(
    prompts=st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    name=st.sampled_from(["p.jsonl", "p.txt"]),
)
def test_json_lines_survive_any_way_of_saving(tmp_path_factory, prompts, encoding, newline, name):
    path = tmp_path_factory.getbasetemp() / name
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    path.write_bytes(newline.join(["", *lines, ""]).encode(encoding))
    assert [line.prompt for line in read_prompts(path)] == prompts


def test_plain_text_is_a_prompt_a_line(tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeff{a} is a set\r\n\r\ncafé".encode())
    assert [line.prompt for line in read_prompts(tmp_path / "p.txt")] == ["{a} is a set", "café"]


def test_messages_and_turns_are_read_with_their_tasks(tmp_path):
    chat = [{"role": "user", "content": "a"}]
    rows = [
        {"messages": chat},
        {"turns": ["b", "c"], "category": "roleplay"},
        {"turns": ["d"], "category": "qa"},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = [(line.prompt, line.task) for line in read_prompts(tmp_path / "p.jsonl")]
    assert lines == [(chat, "prompts"), ("b", "conversation"), ("d", "qa")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b"[" * 100_000, "line 1: not valid JSON"),
        (b'{"text": "a"}', 'line 1: expected an object with "prompt"'),
        (b'{"turns": []}', "line 1: expected an object"),
        (b"\n \n", "holds no prompts"),
        (b'{"prompt": "caf\xe9"}', "is not UTF-8"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_refused_by_line(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(SpeccError, match=message):
        read_prompts(tmp_path / "p.jsonl")


def test_a_sample_is_spread_over_each_task():
    lines = [PromptLine(str(n), "long") for n in range(9)] + [PromptLine("x", "short")]
    assert [line.prompt for line in sample_tasks(lines, 3)] == ["0", "3", "6", "x"]
