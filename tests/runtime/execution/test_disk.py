"""The prefix cache on disk: a later process starts from it, and its output does not change."""

import itertools
import os
import random
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.execution.disk.folder import CacheFolder, Entry
from specc.runtime.options import DiskOptions, Options
from specc.runtime.speculation import decode
from specc.runtime.streams import Stream
from specc.runtime.system import allocate
from support import tiny
from support.answers import TEXT, answer, open_scheduler
from support.bundles import open_service, open_with_scheduler
from support.files import heads
from support.services.serving import assert_every_page_is_free_or_cached

PROMPT = TEXT[:140]
ASKED = {"max_tokens": 30, "ignore_eos": True, "logprobs": 3, "tree": "2,1"}


def files_in(folder):
    """The files of pages and snapshots, in the order in which they would be evicted."""
    files = [path for path in folder.glob("*/*") if len(path.name) == 64]
    return sorted(files, key=lambda path: path.stat().st_mtime_ns)


def restarted(bundle, folder, prompt=PROMPT, device=None, size=None, **options):
    """Loads the bundle for one answer. Returns its cached tokens, its logprobs and its steps."""
    model, scheduler = open_with_scheduler(bundle, device=device, disk=DiskOptions.of(folder, size))
    with model:
        result = model.generate(prompt, **ASKED | options)
    assert_every_page_is_free_or_cached(scheduler)
    return result.stats.cached_tokens, result.logprobs, result.stats.target_steps


@pytest.mark.parametrize(
    ("family", "backend", "device"),
    [
        *((name, "onnxruntime", None) for name in ("llama", "mistral", "gemma4_text", "lfm2")),
        ("gemma3_text", "onnxruntime", None),
        ("qwen3_5_text", "onnxruntime", None),
        ("lfm2", "torch", "stand-in"),
    ],
)
def test_a_restart_gives_the_same_bits_in_the_same_steps(
    family_bundles, tmp_path, family, backend, device
):
    bundle = family_bundles(family, backend, "int8")
    cached, *first = restarted(bundle, tmp_path, device=device)
    assert cached == 0
    assert restarted(bundle, tmp_path, device=device) == (128, *first)

    longer = [*PROMPT, *(entry.token_id for entry in first[0]), 1, 2]  # A chat's next turn.
    cached, *second = restarted(bundle, tmp_path, longer, device, max_tokens=5)
    assert cached == 160
    assert restarted(bundle, None, longer, device, max_tokens=5) == (0, *second)


def test_plain_torch_starts_from_the_disk(family_bundles, tmp_path):
    bundle = family_bundles("lfm2", "torch")
    runs = [restarted(bundle, tmp_path, device="cpu") for _ in range(2)]
    assert [cached for cached, *_ in runs] == [0, 128]
    np.testing.assert_allclose(*([e.logprob for e in run[1]] for run in runs), atol=1e-4)


@pytest.mark.parametrize("head", [None, "eagle3", "dflash"])
def test_a_drafter_reads_no_prompt_again_and_guesses_as_before(bundle, tmp_path, head):
    if head:
        model = heads.target_model()
        drafts, bundle = [heads.save_head(head, tmp_path / "head", model)], tmp_path / "bundle"
        compile_bundle(tiny.save(model, tmp_path / "target"), bundle, drafts=drafts)

    def run():
        service, scheduler = open_service(bundle, disk=DiskOptions.of(tmp_path / "cache", None))
        engine, rows, trees = scheduler.drafters[0].engine, [], []
        run_batch = engine.run
        engine.run = lambda batch: rows.append(len(batch.slots)) or run_batch(batch)
        job = service.prepare(PROMPT, Options(**ASKED))
        job.observer = lambda step: trees.append(step.tree().draft.guesses)
        with closing(service):
            Stream(service, job).result()
        return sum(rows), trees

    (first_rows, first_trees), (rows, trees) = run(), run()
    assert (rows, trees) == (first_rows - 128, first_trees)


def test_a_head_that_has_no_pages_gets_the_targets_features_from_the_disk(tmp_path):
    model = heads.target_model()
    drafts, bundle = [heads.save_head("eagle3", tmp_path / "head", model)], tmp_path / "bundle"
    compile_bundle(tiny.save(model, tmp_path / "target"), bundle, drafts=drafts)
    restarted(bundle, tmp_path, tree="off")
    stored, fresh = (open_scheduler(bundle, disk=DiskOptions.of(f, None)) for f in (tmp_path, None))
    assert [answer(s, [PROMPT], 1)[0][0].cached_tokens for s in (stored, fresh)] == [128, 0]
    np.testing.assert_array_equal(*(s.target.features.array[:140] for s in (stored, fresh)))


def test_texts_that_part_after_a_system_prompt_share_its_snapshot(family_bundles, tmp_path):
    bundle = family_bundles("lfm2")
    prompts = [[*TEXT[:40], *TEXT[start:][:100]] for start in (200, 300, 400)]
    assert [restarted(bundle, tmp_path, prompt)[0] for prompt in prompts] == [0, 0, 32]


def test_another_salt_or_bundle_finds_nothing(bundles, bundle, tmp_path):
    salts = ["a", None, "b", "a"]
    assert [restarted(bundle, tmp_path, cache_salt=salt)[0] for salt in salts] == [0, 0, 0, 128]
    assert restarted(bundles("fp32"), tmp_path, cache_salt="a")[0] == 0


def test_a_servers_request_without_a_key_leaves_nothing(bundle, tmp_path):
    service, _ = open_service(bundle, shared_cache=False, disk=DiskOptions.of(tmp_path, None))
    with closing(service):
        Stream(service, service.prepare(PROMPT, Options(**ASKED))).result()
    assert not files_in(tmp_path)


def test_a_prompts_logprobs_are_computed_and_not_skipped(bundle, tmp_path):
    restarted(bundle, tmp_path)
    with load(bundle, prefix_cache_dir=tmp_path) as model:
        assert len(model.generate(PROMPT, max_tokens=1, prompt_logprobs=0).prompt_logprobs) == 139


DAMAGES = {
    "other bytes": lambda path, _: path.write_bytes(b"\1" + path.read_bytes()[:-1]),
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, _: path.write_bytes(b""),
    "gone": lambda path, _: path.unlink(),
    "another page": lambda path, others: shutil.copy(others[others.index(path) - 1], path),
}


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_a_damaged_file_costs_only_time(family_bundles, tmp_path, family):
    bundle, whole = family_bundles(family), tmp_path / "whole"
    _, *expected = restarted(bundle, whole)
    counts = set()
    for number, damage in zip(range(len(files_in(whole))), itertools.cycle(DAMAGES.values())):
        files = files_in(copy := shutil.copytree(whole, tmp_path / str(number)))
        damage(files[number], files)
        cached, *found = restarted(bundle, copy)
        assert found == expected
        assert restarted(bundle, copy) == (128, *expected)  # It has been written again.
        counts.add(cached)
    assert counts >= {0, 96, 128}


def test_a_request_may_end_while_it_is_read_and_others_decode_meanwhile(
    bundle, tmp_path, monkeypatch
):
    restarted(bundle, tmp_path)
    scheduler = open_scheduler(bundle, disk=DiskOptions.of(tmp_path, None))
    # By this clock each file takes a minute, so each step reads one.
    monkeypatch.setattr(decode, "perf_counter", itertools.count(0, 60).__next__)
    neighbour = scheduler.request([1, 2], Options(max_tokens=50, tree="off"))
    scheduler.add(neighbour)
    scheduler.add(request := scheduler.request(PROMPT, Options(**ASKED)))
    for _ in range(3):
        scheduler.step()
    assert (neighbour.written, request.pending_tokens) == (3, 140)
    scheduler.remove(request)
    scheduler.remove(neighbour)
    assert_every_page_is_free_or_cached(scheduler)


def test_a_crowd_in_a_small_cache_is_preempted_and_gives_the_same_bits(family_bundles, tmp_path):
    bundle = family_bundles("gemma3_text")
    prompts = [[*TEXT[:70], *TEXT[start:][:30]] for start in range(100, 700, 50)]
    with load(bundle, prefix_sharing=False) as model:
        expected = [model.generate(prompt, **ASKED).logprobs for prompt in prompts]
    for _ in range(2):
        cache = {"tokens": 160, "tree_nodes": 64, "disk": DiskOptions.of(tmp_path, None)}
        model, scheduler = open_with_scheduler(bundle, **cache)
        with model:
            streams = [model.stream(prompt, **ASKED) for prompt in prompts]
            assert [stream.result().logprobs for stream in streams] == expected
        assert_every_page_is_free_or_cached(scheduler)


def test_a_full_cache_keeps_the_start_of_the_latest_text(bundles, tmp_path):
    bundle = bundles("fp32")
    restarted(bundle, tmp_path / "unbounded")
    page = files_in(tmp_path / "unbounded")[0].stat().st_size
    for prompt in (TEXT[:140], TEXT[200:340]):
        counts = [restarted(bundle, tmp_path / "small", prompt, size=3 * page)[0] for _ in range(3)]
        assert counts == [0, 96, 96]
        assert len(files_in(tmp_path / "small")) == 3


def test_only_the_owner_can_read_it_and_the_users_files_stay(bundle, tmp_path):
    tmp_path.chmod(0o755)
    (own := tmp_path / "specc-pages").mkdir(0o755)
    for notes in (tmp_path / ("a" * 64), own / "notes.txt"):
        notes.write_bytes(bytes(10**6))
    restarted(bundle, tmp_path, size="40kB")
    modes = {stat.S_IMODE(path.stat().st_mode) for path in files_in(tmp_path)}
    assert (modes, own.stat().st_mode & 0o777, tmp_path.stat().st_mode & 0o777) == (
        {0o600},
        0o700,
        0o755,
    )
    assert (tmp_path / ("a" * 64)).exists() and (own / "notes.txt").exists()


def test_a_folder_that_someone_else_has_made_is_refused(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with pytest.raises(SpeccError, match="belongs to another user"):
        load(bundle, prefix_cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefix_cache_dir": __file__}, "cannot keep the prefix cache in"),
        ({"prefix_cache_dir": ""}, "must be a folder's path"),
        ({"prefix_cache_size": "1GB"}, "needs a prefix_cache_dir"),
        ({"prefix_cache_dir": "x", "prefix_cache_size": "lots"}, "a size such as 1GB"),
        ({"prefix_cache_dir": "x", "prefix_sharing": False}, "needs prefix_sharing"),
    ],
)
def test_bad_settings_are_refused(bundle, settings, message):
    with pytest.raises(SpeccError, match=message):
        load(bundle, **settings)


def test_a_program_that_just_ends_saves_its_pages_and_a_full_disk_gets_one_warning(
    bundle, tmp_path
):
    program = f"""
from specc.runtime import load
model = load({str(bundle)!r}, prefix_cache_dir={str(tmp_path)!r})
print(model.generate({PROMPT}, max_tokens=40, ignore_eos=True).stats.cached_tokens)
"""

    def run(most_bytes):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

        command = [sys.executable, "-B", "-c", program]
        done = subprocess.run(command, capture_output=True, check=True, preexec_fn=limit)
        return int(done.stdout), done.stderr.count(b"Cannot add to the prefix cache")

    assert [*map(run, (1000, 10**9, 10**9))] == [(0, 1), (0, 0), (128, 0)]


# The writer stops itself before its n-th call of a built-in function, in a fork for each n.
KILLED_WRITER = """
import itertools, os, signal, sys
from pathlib import Path
import numpy as np
from specc.runtime.execution.disk.folder import CacheFolder, Entry
from specc.runtime.system import allocate

entries = [Entry(f"{n:064x}", n, np.add(content := allocate(12288), n, content)) for n in range(5)]
for point in itertools.count(0, 2):
    if not os.fork():
        folder, calls = CacheFolder(Path(sys.argv[1], str(point)), 40_000), itertools.count()
        def stop(frame, event, argument):
            if event == "c_call" and next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(stop)
        folder.write(entries)
        os._exit(0)
    if not os.wait()[1]:
        break
"""


def test_a_writer_that_is_killed_at_any_point_leaves_a_cache_that_works(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], check=True)
    content, outcomes = allocate(12288), set()
    for path in tmp_path.iterdir():
        folder, names = CacheFolder(path, 40_000), [file.name for file in files_in(path)]
        assert all(
            folder.read(name, content) and {*content[:-8]} == {int(name, 16)} for name in names
        )
        outcomes.add((len(names), (path / "specc-pages/unfinished").exists()))
        for n in range(10, 14):
            folder.write([Entry(f"{n:064x}", n, content)])
            assert folder.read(f"{n:064x}", content)
            assert sum(file.stat().st_size for file in path.glob("*/*")) <= 40_000
    assert len([*tmp_path.iterdir()]) > 100
    assert outcomes >= {*itertools.product(range(3), (False, True))}


def test_processes_share_a_folder_even_while_some_are_killed(endless_bundle, tmp_path):
    prompts = [TEXT[start:][:300] for start in range(0, 400, 100)]
    program = f"""
import itertools
from specc.runtime import load
disk = {{"prefix_cache_dir": {str(tmp_path)!r}, "prefix_cache_size": "200kB"}}
model = load({str(endless_bundle)!r}, threads=1, cache_tokens=320, **disk)
for prompt in itertools.cycle({prompts}):
    print(model.generate(prompt, max_tokens=1, logprobs=0).logprobs[0].logprob, flush=True)
"""
    with load(endless_bundle) as model:
        expected = [
            model.generate(p, max_tokens=1, logprobs=0).logprobs[0].logprob for p in prompts
        ]

    def run_and_kill(seed):
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
            found = [
                float(process.stdout.readline()) for _ in range(random.Random(seed).randint(4, 30))
            ]
            process.kill()
        assert found == (expected * 8)[: len(found)]

    with ThreadPoolExecutor(2) as pool:
        assert len([*pool.map(run_and_kill, range(8))]) == 8
    assert 0 < sum(file.stat().st_size for file in files_in(tmp_path)) <= 200_000
