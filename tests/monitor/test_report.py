import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

from jaxlm.cli import main
from jaxlm.monitor.history import read_history
from tests.monitor.tracking import DAMAGE

MARKUP = "</script><script>document.title = 'run'</script><b>bold</b> & %{x} {{ 7 * 7 }} <!--"
TIMES = {"time/step": 60.0, "time/data": 10.0, "time/eval": 0.0, "time/lost": 10.0}
EVENTS = [
    {"event": "started", "step": 0},
    {"event": "sample", "step": 2, "text": "an early sample"},
    {"event": "worker_started", "rank": 1, "pid": 5},
    {"event": "resumed", "step": 3},
    {"event": "recovered", "cause": MARKUP, "source": "snapshot", "step": 3, "steps_lost": 1, "seconds": {"load": 2}},
    {"event": "sample", "step": 8, "text": "an abandoned sample"},
    {"event": "rolled_back", "cause": "a spike", "from_step": 9, "step": 5, "steps_lost": 4, "skipped": [6, 9]},
    {"event": "sample", "step": 8, "text": MARKUP},
    {"event": "finished", "step": 10, "seconds": 80.0, "peak_bytes": 1, "goodput": 0.875},
]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.texts, self.scripts = source, [], [], []
        self.feed(source)
        self.figures = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            (self.scripts if self.cdata_elem == "script" else self.texts).append(data.strip())

    def after(self, text, count):
        return self.texts[self.texts.index(text) + 1 :][:count]

    def traces(self, **wanted):
        """Of the loss."""
        return [trace for trace in self.figures[0]["data"] if wanted.items() <= trace.items()]


def write_run(folder, rows, events=(), **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "events.jsonl").write_text("".join(json.dumps({"time": 0, **event}) + "\n" for event in events))
    return folder


def steps(count=10):
    measured = {"lr": 0.1, "grad_norm": 2.0, "tokens_per_s": 1500.0, "mfu": None}
    return [{"step": step, "tokens": 100 * step, "loss": 1 / step, **measured} for step in range(1, count + 1)]


@pytest.fixture
def report(tmp_path):
    def run(*folders):
        assert main(["report", *map(str, folders), "--out", str(tmp_path / "report.html")]) == 0
        return Page((tmp_path / "report.html").read_text())

    return run


@pytest.fixture
def two_runs(tmp_path):
    rows = [{"step": 0, "val_loss": 3.0}, *(row | TIMES for row in steps())]
    first = write_run(tmp_path / "<b>a" / "run", rows, EVENTS, seed=0, optim={"lr": 0.1}, eval={"prompt": MARKUP})
    return first, write_run(tmp_path / "b" / "run", steps(4), seed=0, optim={"lr": 0.2})


@pytest.mark.smoke
def test_a_run_shows_its_curves_time_recoveries_and_samples(report, two_runs):
    page = report(two_runs[0])
    assert page.after("finished", 6) == ["10", "1,000", "0.1000", "3.0000", "1,500", "0:01:20"]
    assert [figure["data"][-1]["y"][0] for figure in page.figures] == [3.0, 0.1, 2.0, 1500.0]
    assert page.after("Where the time went", 6) == [
        *("steps", "75.0%", "waiting for data", "12.5%", "lost to faults", "12.5%")
    ]
    assert [trace["x"] for trace in page.traces(hoverinfo="text")] == [[3], [5]]
    assert page.after("Recovered", 3) == ["3", MARKUP, "from the snapshot, 1 step lost, load 2.0 s"]
    assert page.after("a spike", 1) == ["from step 9, 4 steps lost, skipped the batches of steps 6 to 9"]
    assert page.after("Samples", 4) == ["step 8", MARKUP, "step 2", "an early sample"]


def test_runs_are_overlaid_and_only_their_differences_are_listed(report, two_runs):
    page = report(*two_runs)
    assert page.after("Config differences", 9) == [
        *("<b>a/run", "b/run", "optim.lr", "0.1", "0.2", "eval.prompt", MARKUP, "(absent)", "Events of")
    ]
    assert [trace["x"][-1] for name in ("&lt;b&gt;a/run", "b/run") for trace in page.traces(name=name)] == [10, 4]
    assert len(page.scripts) == 3
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & set(attributes)]


@pytest.mark.parametrize("damage", ["", "\0\n"], ids=["intact", "damaged"])
def test_any_new_column_gets_a_chart_even_if_it_appears_late(report, tmp_path, damage):
    rows = steps(20_000)  # more than the block from which Arrow infers the columns
    rows[-3] |= {"z_loss": 3, "note": "text", "reward/length": 1.5}
    rows[-2] |= {"z_loss": 0.5, "reward/<b>format": 2.5}
    rows[-1] |= {"z_loss": 0.25, MARKUP: 7}
    run = write_run(tmp_path / "run", rows)
    (path := run / "metrics.jsonl").write_text(damage + path.read_text().rstrip())
    page = report(run)
    assert page.after("Tokens per second", 4) == ["z_loss", "reward/*", "</*", "Config"]
    z_loss, rewards, _ = (figure["data"] for figure in page.figures[4:])
    assert [(trace["x"], trace["y"]) for trace in z_loss] == [([19_998, 19_999, 20_000], [3, 0.5, 0.25])]
    assert [(trace["name"], trace["y"]) for trace in rewards] == [("length", [1.5]), ("&lt;b&gt;format", [2.5])]
    assert len(page.scripts) == 3


def test_a_source_whose_name_is_not_utf8_gets_a_curve(report, tmp_path):
    page = report(write_run(tmp_path / "run", [{"step": 1, "val_loss/caf\udce9": 1.5}]))
    assert page.figures[0]["data"][0]["y"] == [1.5]


def test_a_long_run_is_thinned_without_hiding_a_spike(report, tmp_path):
    rows = [{"step": step, "lr": 0.1, "loss": 2 + step % 7 / 100} for step in range(1, 50_001)]
    for step, loss in {12_345: 9.0, 12_346: 0.5, 49_999: 7.0, 30_001: None}.items():
        rows[step - 1]["loss"] = loss
    extremes, mean, not_finite = report(write_run(tmp_path / "run", rows)).traces()
    assert {(12_345, 9.0), (12_346, 0.5), (49_999, 7.0)} < set(zip(extremes["x"], extremes["y"], strict=True))
    assert len(extremes["x"]) + len(mean["x"]) <= 3002
    assert mean["y"][0] == pytest.approx(sum(row["loss"] for row in rows[:50]) / 50)
    assert not_finite["x"] == [30_001]


@pytest.mark.parametrize(
    ("change", "last_step", "warning"),
    [
        pytest.param(lambda text: text[:-20], 9, "", id="half a line"),
        pytest.param(lambda text: '{"step": "1"}\n' + text, 10, "step is missing or not a number", id="step as text"),
        pytest.param(lambda text: text[:-1], 10, "", id="no last newline"),
        pytest.param(lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), 10, "", id="saved on Windows"),
        pytest.param(lambda text: text.replace("\n", "\n\0\0\n", 1), 10, "metrics.jsonl:2 is not", id="damaged"),
    ],
)
def test_a_file_that_is_unfinished_or_damaged_gives_its_whole_rows(
    report, tmp_path, capsys, change, last_step, warning
):
    run = write_run(tmp_path / "run", steps(), EVENTS)
    for path in run.glob("*.jsonl"):
        path.write_text(change(path.read_text()))
    page = report(run)
    assert page.traces(name=" ")[0]["x"] == list(range(1, last_step + 1))
    assert ("finished" if last_step == 10 else "in progress") in page.texts
    messages = capsys.readouterr().err
    assert warning in messages if warning else not messages


@pytest.mark.parametrize("line", DAMAGE.values(), ids=DAMAGE)
def test_any_damaged_line_is_named(tmp_path, caplog, line):
    run = write_run(tmp_path / "run", steps(), EVENTS)
    for path in run.glob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\n" + line + b"\n", 1))
    history = read_history(str(run))
    assert (history.metrics["step"].tolist(), len(history.events)) == ([*range(1, 11)], len(EVENTS))
    assert [message.split()[0] for message in caplog.messages] == [f"{run}/events.jsonl:2", f"{run}/metrics.jsonl:2"]


def test_events_with_damaged_fields_and_a_cut_config_are_left_out(report, tmp_path, capsys):
    fields = [{"event": 1}, {"time": 1e99}, {"step": "x"}, {"first": 1}, {"skipped": [1]}, {"seconds": {"a": None}}]
    fields += [{"path": 1}, {"goodput": "high"}, {"event": "resumed", "step": [1]}, {"step": None}]
    run = write_run(tmp_path / "run", steps(), [*({"event": "sample", "step": 1, "text": ""} | x for x in fields)])
    (run / "config.json").write_text('{"seed": ')
    assert report(run).traces(name=" ")[0]["x"] == [*range(1, 11)]
    assert re.search(r"config.json is damaged.*events.jsonl:1 .*with 9 more", capsys.readouterr().err, re.DOTALL)


def test_a_run_that_has_only_begun_has_a_page(report, tmp_path):
    (tmp_path / "config.json").write_text('{"seed": 3}')
    assert "No step has been logged yet." in report(tmp_path).texts


def test_mistakes_are_named_and_overwrite_nothing(tmp_path, capsys, two_runs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = two_runs[0] / "metrics.jsonl"
    before = metrics.read_bytes()
    for arguments, message in [
        (["nowhere"], "nowhere is not a run folder"),
        ([metrics], "is not a run folder"),
        ([two_runs[0], "--out", tmp_path], "is a folder"),
        ([two_runs[0], "--out", metrics], "is not an .html file, so it is not overwritten"),
    ]:
        assert main(["report", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert metrics.read_bytes() == before
    assert not (tmp_path / "report.html").exists()


_USE_THE_PAGE = """<script>(async () => {
  await Plotly.relayout(plots[0], { "xaxis.range[0]": 2, "xaxis.range[1]": 6 });
  boxes[1].click();
  await new Promise((done) => setTimeout(done, 100));
  Plotly.Fx.hover(plots[0], [{ curveNumber: 1, pointNumber: 0 }], "xy2");
  const hover = plots[0].querySelector(".hovertext").textContent;
  const curves = plots.map((plot) => plot.querySelectorAll(".subplot.xy .trace").length);
  console.log(encodeURIComponent(JSON.stringify([document.title, plots[2].layout.xaxis.range, curves, hover])));
})()</script>"""


@pytest.mark.services
def test_a_browser_draws_the_page_offline_and_shows_text_as_text(report, two_runs, tmp_path):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    (used := tmp_path / "used.html").write_text(report(*two_runs).source + _USE_THE_PAGE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"),
        *(f"--user-data-dir={tmp_path}/profile", "--enable-logging=stderr", "--virtual-time-budget=5000", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    result = subprocess.run([chromium, *flags, used.as_uri()], capture_output=True, text=True, timeout=300, check=True)
    # A script's error, or a request that the page's policy blocks, would be one more message.
    (message,) = re.findall(r'CONSOLE[^\]]*\] "(.*)", source: (?!chrome)', result.stderr)
    title, zoomed, curves, hover = json.loads(unquote(message))
    assert (title, zoomed, curves) == ("<b>a/run, b/run · jaxlm", [2, 6], [6, 3, 3, 3])  # with the marks
    assert hover == f"<b>a/run Recovered at step 3. {MARKUP[:80]}"


def changed(step, event="changed", **more):
    return {"event": event, "step": step, "changes": {"optim.lr": [0.1, MARKUP]}, **more}


def test_changes_are_marked_unless_they_were_undone(tmp_path, report):
    events = [changed(2, "stage"), changed(4), {"event": "resumed", "step": 4}, changed(4, lr_jump=[0.01, 0.1])]
    events += [changed(8), {"event": "resumed", "step": 6}, {"event": "changed", "changes": 3}]
    page = report(write_run(tmp_path / "run", steps(), events))
    assert [trace["x"] for trace in page.traces(mode="markers") if trace["marker"]["symbol"] == "diamond"] == [[2, 4]]
    assert page.after("Changed", 3) == ["4", f"optim.lr: 0.1 → {MARKUP}", "the learning rate jumps from 0.01 to 0.1"]
    assert "b" not in [tag for tag, attributes in page.tags if not attributes]


def test_a_branch_is_drawn_with_its_ancestors_while_they_hold_the_same_run(tmp_path, capsys, report):
    def branch(name, parent, step, loss, own_loss):
        event = changed(step, "branched", parent=f"/moved/{parent}", parent_loss=loss)
        return write_run(tmp_path / name, [row | {"loss": own_loss} for row in steps()[step:]], [event])

    write_run(tmp_path / "root", steps(), [changed(1), changed(5)])
    branch("child", "root", 2, 0.5, 7)
    history = read_history(str(branch("grandchild", "child", 6, 7, 9)))
    assert history.column("loss").tolist() == [1, 0.5, 7, 7, 7, 7, 9, 9, 9, 9]
    assert [(each.title, each.step) for each in history.incidents] == [("Changed", 1), ("Branched", 2), ("Branched", 6)]
    for name, parent in [("other", "root"), ("orphan", "gone"), ("circle", "circle")]:
        assert report(branch(name, parent, 2, 0.6, 7)).traces()[-1]["x"][0] == 3
        assert f"{name} is drawn without its parent" in capsys.readouterr().err
