from itertools import groupby

from specc.runtime.options import Hardware, Options
from specc.tools.bench import concurrency
from specc.tools.prompts.rows import PromptLine
from support.bundles import open_on


def test_no_mode_s_steps_run_on_another_s_clock(bundles, monkeypatch):
    path, step, turns = bundles("fp16", backend="torch"), concurrency._Run.step, []
    bundle, backend = open_on(path, device="stand-in")
    monkeypatch.setattr(concurrency, "open_bundle", lambda *_: (bundle, backend))
    monkeypatch.setattr(concurrency._Run, "step", lambda run: turns.append(run) or step(run))
    modes = {tree: Options(max_tokens=4, raw=True, tree=tree) for tree in ("off", "1")}
    concurrency.run(path, [PromptLine("Hello")], modes, [1], Hardware(), None, print)
    assert len([*groupby(turns)]) == len(modes) < len(turns)
    assert not backend.device.queue
