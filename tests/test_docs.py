"""Each page's commands and programs, in order, in a folder where its names are tiny models."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.tools.bench.processes import SPECC, free_ports, start_server
from specc.tools.bench.recurrent import write_random_model
from specc.tools.cli.program import cli
from specc.tools.compare.__main__ import compare
from support import seeing, tiny
from support.bundles import with_text
from support.pictures import picture
from support.reports import printed
from support.services.serving import in_triton

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")]
PAGES += sorted(ROOT.glob("docs/*.md"))
TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
# These need a GPU or the CUDA toolkit, so they are only parsed.
PARSED_ONLY = ("--backend tensorrt", "specc build-plugins")
# Rounds only steady a benchmark's figures, which nothing here reads.
ONE_ROUND = tuple(
    f"python -m specc.tools.bench.{name}" for name in ("gpu.host", "heads", "recurrent", "stages")
)


def blocks_of(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take for granted. A folder comes before a hub model of the same name."""
    folder = tmp_path_factory.mktemp("docs")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([" the"])  # as the long-context benchmark expects
    model = tiny.tiny_model(max_position_embeddings=8192, vocab_size=tiny.VOCAB_SIZE + 1)
    target = tiny.save(model, folder / TARGET, tokenizer)
    draft = tiny.save(tiny.perturbed(model, 0.1), folder / DRAFT, tokenizer)
    for source, name in ((target, "model.onnx"), (draft, "draft.onnx")):
        export(source, folder / name)
        export(source, folder / Path(source).name / "onnx/model.onnx")
    compile_bundle(target, folder / "endless", drafts=[draft])
    with_text(folder / "endless", folder / "bundle", stop_token_ids=[tiny.END_TOKEN])
    for variant in ("tuned", "fp32", "int8"):
        shutil.copytree(folder / "bundle", folder / f"bundle-{variant}")
    sizes = tiny.family_model("qwen3_5_text", max_position_embeddings=8192).config.to_diff_dict()
    del sizes["model_type"]
    sizes["vocab_size"] += 1
    write_random_model(folder / "random-qwen", target, "qwen3_5_text", sizes)
    questions = [{"category": task, "turns": [f"A {task}?"]} for task in ("qa", "summarization")]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "{n}?"}}\n' for n in range(32)))
    seeing.save("idefics3", folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    picture(80, 60).save(folder / "photo.jpg")
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


class Reader:
    """Types in what a page says. A server stays up until the end of its block."""

    def __init__(self, folder):
        self.folder, self.port = folder, None
        self.variables = os.environ | {
            "PATH": f"{SPECC.parent}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "SPECC_CACHE": str(folder / "cache"),
            "no_proxy": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_MASTER_PORT": str(free_ports(1)[0]),  # torchrun's
        }

    def run(self, *command, cwd=None):
        done = subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self.variables,
            input=b"Hi\n",
            capture_output=True,
            timeout=600,
        )
        assert done.returncode == 0, (command, done.stderr[-2000:])
        return done.stdout

    def python(self, program):
        if "import" in program:
            assert self.run("python", "-c", program)
        else:  # an excerpt
            assert any(program in path.read_text() for path in ROOT.glob("models/**/*.py"))

    def sh(self, block):
        parsed_only = any(sign in block for sign in PARSED_ONLY)
        with ExitStack() as servers:
            for line in block.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                if words[0] in ("pip", "make"):
                    getattr(self, words[0])(*words[1:])
                elif not parsed_only:
                    self.command(line, words, servers)
                elif "specc" in words:
                    name, *arguments = words[words.index("specc") + 1 :]
                    cli.commands[name].make_context(name, arguments)

    def command(self, line, words, servers):
        if words[:2] == ["specc", "serve"]:
            serve = start_server(
                lambda port: [SPECC, *words[1:], "--port", port],
                cwd=self.folder,
                env=self.variables,
            )
            self.port = servers.enter_context(serve).ports[0]
        elif words[:3] == ["python", "-m", "specc.tools.serving.fleet"]:
            fleet = start_server(
                lambda port: [port if word == "8000" else word for word in words],
                cwd=self.folder,
                env=self.variables,
            )
            assert servers.enter_context(fleet).post("/v1/completions", {"prompt": "x"})["choices"]
        elif words[:2] == ["tritonserver", "--model-repository"]:
            self.port = servers.enter_context(in_triton(self.folder / words[2])).ports[0]
        elif words[0] == "specc" and words[1] in ("compile", "export", "tune"):
            with chdir(self.folder):  # in this process, which has imported torch already
                printed(cli, *words[1:], *(["--minutes", 0.1] if words[1] == "tune" else []))
        elif words[0] == "curl":
            words = [word.replace(":8000/", f":{self.port}/") for word in words]
            answer = json.loads(self.run(*words, "--fail-with-body"))
            assert answer.keys() & {"choices", "content", "text_output"}
        elif line.startswith(ONE_ROUND):
            self.run(*words, "--rounds", "1")
        else:
            self.run("bash", "-o", "pipefail", "-c", line)

    def pip(self, verb, requirement):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = re.fullmatch(r"\.\[(.*)\]", requirement)[1].split(",")
        assert verb == "install" and project["optional-dependencies"].keys() >= {*extras}

    def make(self, target, arguments=None):
        self.run("make", "--dry-run", target, cwd=ROOT)
        if arguments:
            compare.make_context(target, shlex.split(arguments.removeprefix("ARGS=")))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p)], ids=lambda page: page.name)
def test_a_page_works_as_written(page, files, tmp_path):
    reader = Reader(shutil.copytree(files, tmp_path / "folder"))
    for language, block in blocks_of(page):
        getattr(reader, language)(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / name if name else page
        assert path.is_file(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_source_file_and_folder_that_a_page_names_exists():
    """A page may leave out the start of a path, as in `shapes/`."""
    folders = ("compiler", "models", "runtime", "tools", "plugins_*", "tests", "examples", "deploy")
    paths = [path for folder in folders for path in ROOT.glob(f"{folder}/**/*")]
    known = "\n".join(f"{path}{'/' * path.is_dir()}" for path in paths) + "\n"
    known += "".join(f"{path}/\n" for path in ROOT.iterdir())
    elsewhere = ("build/", "plans/", "draft-", "include/", "lib/")  # Outputs, and TensorRT's files.
    for page in PAGES:
        named = re.findall(r"`(\w[\w/-]*(?:/|\.py|\.cpp|/\w+\.h))`", page.read_text())
        missing = [n for n in named if f"/{n}\n" not in known and not n.startswith(elsewhere)]
        assert not missing, page.name


def test_the_tree_in_the_design_goes_through_the_cache_as_drawn():
    pool = PagePool(4)
    sequence = KvSequence(pool)
    sequence.extend_chain([0] * 30, scored=0)
    assert KvSequence(pool).reserve(64)  # Another sequence takes pages 1 and 2.
    words = ["is", "clear", "today", "blue", "and", "because"]
    tree = sequence.extend(range(6), [NO_PARENT, 0, 1, 0, 3, 3], scored=6)
    sequence.commit([0, 3, 5])
    following = sequence.extend([6], [NO_PARENT], scored=1)

    page = (ROOT / "docs/design.md").read_text()
    for row, word in enumerate(words):
        seen = ", ".join(str(other) for other in range(6) if tree.masks[row] >> other & 1)
        assert f"| {row} | {word} | {tree.positions[row]} | {tree.slots[row]} | {seen} |" in page
    assert f"`{list(tree.pages)}`" in page and f"`{following.moves}`" in page
    assert following.slots == [97]
