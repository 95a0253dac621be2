import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import SpeccError
from specc.tools.bench.decoding import sample_tasks
from specc.tools.prompts.files import read_prompts
from specc.tools.prompts.rows import PromptLine

USER = {"role": "user", "content": "a"}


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


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    return read_prompts(tmp_path / name)


@given(
    prompts=st.lists(
        st.text("ab ,;|\t\n\"'é☃", min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=4
    ),
    separator=st.sampled_from(",;\t|"),
    header=st.sampled_from(["prompt", "Prompt", " PROMPT ", "Question"]),
    title=st.sampled_from([[], [["Prompts", "", ""], []], [["Our tests, of May"]]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_survives_any_way_of_saving(
    tmp_path_factory, prompts, separator, header, title, quoting, encoding
):
    text = io.StringIO()
    rows = [[f"00{number}", prompt, "a note"] for number, prompt in enumerate(prompts)]
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([*title, ["ID", header, "notes"], ["", "", ""], *rows, [], ["", "", ""]])
    path = tmp_path_factory.getbasetemp() / "p.CSV"
    path.write_bytes(text.getvalue().encode(encoding))
    assert [(line.ids["id"], line.prompt) for line in read_prompts(path)] == [
        (number, prompt) for number, prompt, _ in rows
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'prompt\nHello, you\n"Say ""hi"""\n'),
        ("p.csv", 'sep=;\nprompt;x\nHello, you\n"Say ""hi""";1\n'),
        ("p.csv", '"Hello, you"\n"Say ""hi"""\n'),
        ("p.txt", 'id\tprompt\n1\tHello, you\n2\tSay "hi"\n'),
        ("p.json", json.dumps(["Hello, you", 'Say "hi"'], indent=1)),
        ("p.txt", json.dumps(["Hello, you", 'Say "hi"'])),
        ("p", json.dumps([{"prompt": "Hello, you"}, {"prompt": 'Say "hi"'}], indent=1)),
        ("p.json", '{\n "prompt": "Hello, you"\n}\n{\n "prompt": "Say \\"hi\\""\n}'),
        ("p.csv", '```csv\nprompt,id\n"Hello, you",1\n"Say ""hi""",2\n```\n'),
        ("p.jsonl", '```json\r\n"Hello, you"\r\n"Say \\"hi\\""\r\n```'),
        ("p.txt", '```\nHello, you\nSay "hi"\n```\n'),
    ],
    ids=range(11),
)
def test_each_form_gives_the_same_prompts(tmp_path, name, text):
    assert [line.prompt for line in read(tmp_path, name, text)] == ["Hello, you", 'Say "hi"']


@pytest.mark.parametrize("first", ["[INST] Hi", '["a"] is a list', "prompt", "Text, or prose?"])
def test_plain_text_that_looks_like_more_stays_plain(tmp_path, first):
    assert [line.prompt for line in read(tmp_path, "p.txt", f"{first}\nb")] == [first, "b"]


def test_a_row_keeps_its_own_options_in_any_form(tmp_path):
    options = {"max_tokens": 64, "temperature": 0.7, "raw": True, "tree": "2", "stop": " ."}
    table = 'Prompt;Max tokens;temperature;raw;tree;stop;seed\na;64.0;0,7;TRUE;2;" .";\n'
    rows = json.dumps({"prompt": "a", "seed": None, "answer": "b", **options})
    assert read(tmp_path, "p.csv", table)[0].options == options
    assert read(tmp_path, "p.jsonl", rows)[0].options == options


def test_a_whole_number_may_be_written_as_a_float(tmp_path):
    row = {"prompt": "a", "max_tokens": 6.0, "seed": 1e3, "stop_token_ids": [2.0]}
    options = read(tmp_path, "p.jsonl", json.dumps(row))[0].options
    assert (
        json.dumps(options, sort_keys=True)
        == '{"max_tokens": 6, "seed": 1000, "stop_token_ids": [2]}'
    )
    for wrong in ({"max_tokens": 6.5}, {"seed": 1e18}):
        with pytest.raises(SpeccError, match="must be a whole number"):
            read(tmp_path, "p.jsonl", json.dumps(row | wrong))


@pytest.mark.parametrize(
    ("row", "system"),
    [
        ({"prompt": "a"}, "Be"),
        ({"turns": ["a", "b"]}, "Be"),
        ({"messages": [USER]}, "Be"),
        ({"messages": [USER | {"role": " User"}]}, "Be"),
        ({"messages": [USER | {"role": "User:"}]}, "Be"),
        ({"messages": [USER], "system": [{"type": "text", "text": "Be"}]}, "Be"),
        ({"conversations": [{"from": "human", "value": "a"}]}, "Be"),
        ({"custom_id": "r", "body": {"messages": [USER]}}, "Be"),
        ({"messages": [{"role": "system", "content": "Be"}, USER]}, "Be"),
        ({"messages": [{"role": "system", "content": "brief"}, USER]}, "Be\n\nbrief"),
    ],
)
def test_a_row_s_system_prompt_goes_with_any_form_of_chat(tmp_path, row, system):
    (line,) = read(tmp_path, "p.jsonl", json.dumps({"system": "Be"} | row))
    assert line.prompt == [{"role": "system", "content": system}, USER]


def test_a_system_prompt_does_not_hide_an_empty_cell(tmp_path):
    assert read(tmp_path, "p.csv", "system,prompt\nBe,")[0].prompt == ""


def test_any_row_may_use_openais_names(tmp_path):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 1}}}
    row = {"prompt": "a", "response_format": form, "max_completion_tokens": 5}
    table = f"prompt;response_format;max_completion_tokens\na;{json.dumps(form)};5"
    for name, text in {"p.jsonl": json.dumps(row), "p.csv": table}.items():
        (line,) = read(tmp_path, name, text)
        assert line.options == {"json_schema": {"const": 1}, "max_tokens": 5}


def test_openais_batch_format_is_read(tmp_path):
    parts = [{"type": "text", "text": "a"}]
    chat = {"messages": [{"role": "developer", "content": parts}], "max_completion_tokens": 5}
    bodies = [chat | {"logprobs": True, "top_logprobs": 2, "n": 1}, {"prompt": "b", "seed": 1}]
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": "/v1/x", "body": {"model": "m", **body}}
        for n, body in enumerate(bodies)
    ]
    first, second = read(tmp_path, "p.jsonl", "\n".join(map(json.dumps, rows)))
    assert (first.ids, first.prompt) == ({"custom_id": "r0"}, [{"role": "system", "content": "a"}])
    assert first.options == {"max_tokens": 5, "logprobs": 2}
    assert (second.prompt, second.options) == ("b", {"raw": True, "seed": 1})


def test_a_sharegpt_conversation_is_read_up_to_its_last_answer(tmp_path):
    speakers = ["system", "human", "gpt", "human", "gpt"]
    turns = [{"from": speaker, "value": str(n)} for n, speaker in enumerate(speakers)]
    (line,) = read(tmp_path, "p.json", json.dumps([{"id": "x", "conversations": turns}], indent=2))
    assert [(m["role"], m["content"]) for m in line.prompt] == [
        *(("system", "0"), ("user", "1"), ("assistant", "2"), ("user", "3"))
    ]
    assert line.ids == {"id": "x"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "instruction,input\na,b", "columns instruction and input, and either"),
        ("p.csv", "prompt,Prompt\na,b", "either could hold"),
        ("p.csv", "first name,last name\na,b", 'no column named "prompt"'),
        ("p.csv", "Frage\nWarum nicht?", 'no column named "prompt"'),
        ("p.csv", "id,prompt\n1,a\n2,b, c", "line 3: it has more cells than the header"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "line 2: unexpected end of data"),
        ("p.csv", "prompt,max_tokens\na,1.024", "line 2: max_tokens must be .* '1.024'"),
        ("p.csv", "prompt,raw\na,maybe", "line 2: raw must be true or false"),
        ("p.csv", "id,prompt\n", "holds no prompts"),
        ("p.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
        ("p.json", '["a", 2]', "item 2: expected an object"),
        ("p.json", '{"custom_id": "a", "body": {"prompt": "a", "n": 2}}', "not support 'n'"),
    ],
    ids=range(12),
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(SpeccError, match=message):
        read(tmp_path, name, text)


def test_a_sample_is_spread_over_each_task():
    lines = [PromptLine(str(n), "long") for n in range(9)] + [PromptLine("x", "short")]
    assert [line.prompt for line in sample_tasks(lines, 3)] == ["0", "3", "6", "x"]
