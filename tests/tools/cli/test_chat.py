"""`specc chat`, through a pipe and in a real terminal."""

import os
import signal
import subprocess
from subprocess import PIPE

import pexpect
import pytest
from click.testing import CliRunner

from specc.runtime import Delta, SpeccError, load
from specc.tools.bench.processes import SPECC
from specc.tools.cli.printing import AnswerPrinter
from specc.tools.cli.program import cli
from support.bundles import with_text


def chat(bundle, content, *flags):
    arguments = ["chat", str(bundle), "--max-tokens", "6", *flags]
    return CliRunner().invoke(cli, arguments, input=content, catch_exceptions=False)


def answers(bundle, questions, messages=()):
    model, messages = load(bundle), [*messages]
    for question in questions:
        messages.append({"role": "user", "content": question})
        messages.append(
            {"role": "assistant", "content": model.generate(messages, max_tokens=6).text}
        )
        yield messages[-1]["content"] + "\n"


def test_each_piped_line_is_a_turn_that_sees_the_earlier_ones(bundle):
    content = "\ufeffHi\r\n\r\ncafé?\n/clear\nAnew\n/exit\nunread".encode()
    done, system = chat(bundle, content, "--system", "Be"), [{"role": "system", "content": "Be"}]
    expected = [*answers(bundle, ["Hi", "café?"], system), *answers(bundle, ["Anew"], system)]
    assert done.stdout_bytes.decode() == "".join(expected)
    assert done.stderr.count("tokens a step") == 3
    alone = CliRunner().invoke(
        cli, ["generate", str(bundle), "Hi", "--system=Be", "--max-tokens=6"]
    )
    assert alone.stdout_bytes.decode() == expected[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_piped_text_is_read_as_a_file_is(bundle, encoding, end):
    content = f"Hi{end}café?{end}".encode(encoding)
    assert chat(bundle, content).stdout_bytes.decode() == "".join(answers(bundle, ["Hi", "café?"]))
    whole = CliRunner().invoke(cli, ["generate", str(bundle), "--max-tokens=6"], input=content)
    assert [whole.stdout_bytes.decode()] == [*answers(bundle, ["Hi\ncafé?\n"])]


def test_a_piped_turn_is_answered_before_the_next_one_comes(bundle):
    command = [SPECC, "chat", bundle, "--max-tokens", "6"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        process.stdin.write(b"a\n")
        process.stdin.flush()
        assert b"tokens a step" in process.stderr.readline()


def test_old_turns_make_way_but_one_that_cannot_fit_is_refused(bundle):
    done = chat(bundle, "a fairly long question\n" * 12)
    assert done.stderr.count("first token") == 12 and "earlier turns forgotten" in done.stderr
    with pytest.raises(SpeccError, match="the context holds"):
        chat(bundle, "x" * 999)
    with pytest.raises(SpeccError, match="not valid Unicode"):
        chat(bundle, b"caf\xe9")
    with pytest.raises(SpeccError, match="standard input is not UTF-8"):
        chat(bundle, "Hi".encode("utf-16")[:-1])


def test_a_model_without_a_template_is_refused(bundle, tmp_path):
    with pytest.raises(SpeccError, match="no chat template; use `specc generate`"):
        chat(with_text(bundle, tmp_path / "raw", chat_template=None), "Hi")


def test_a_model_cannot_send_commands_to_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    AnswerPrinter().add(Delta(text="a\x1b]0;title\x07\x9b2J\r\n\tb"))
    assert capsys.readouterr().out == "a]0;title2J\n\tb"


def test_in_a_terminal_ctrl_c_stops_an_answer_and_the_arrow_keys_recall_a_line(endless_bundle):
    terminal = pexpect.spawn(
        str(SPECC),
        ["chat", str(endless_bundle), "--max-tokens", "7000", "--tree", "off"],
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        timeout=60,
    )
    prompt, entered = r"\x1b\[\?2004h", r"\x1b\[\?2004l"  # it turns bracketed paste on, and off
    terminal.expect(prompt)
    for keys in ("a question", "\x1b[A"):  # a second Ctrl-C must not end the program either
        terminal.send(keys)
        terminal.expect("a question")
        terminal.send("\r")
        terminal.expect(entered + "(?s:.{80})")
        terminal.sendintr()
        terminal.expect(r"\[stopped\]")
        terminal.expect(prompt)
    terminal.send("half a line\x03")
    terminal.expect(prompt)
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_the_version():
    assert CliRunner().invoke(cli, ["--version"]).stdout.split()[-1] == "0.1.0"
