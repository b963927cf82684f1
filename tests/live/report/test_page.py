"""Reports of files and of simulated jobs, in a real browser."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
from playwright.sync_api import expect

import orch as sdk
from orch.present.figures import make_figures, step_map
from orch.present.pages import render_report
from orch_analysis.align.tables import spread
from orch_analysis.merge import merge
from orch_analysis.reduce.metrics import NodeDigest
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.stacks import Frame
from orch_analysis.schema.summary import (
    OperatorSummary,
    RankSummary,
    SessionInfo,
    StackGroup,
    Summary,
)
from tests.support import simulated_run as sim
from tests.support.browser import PHONE, fits_the_window, offline_page
from tests.support.large_session import large_session
from tests.support.processes import orch
from tests.support.reports import column, saved, table_named
from tests.support.synthetic import SyntheticJob
from tests.support.synthetic_gloo import digests, pipeline

DLRM = Path(__file__).parents[4] / "shared" / "data" / "traces" / "dlrm-8rank-v100"
TF32 = Path(__file__).parents[2] / "recordings" / "mlp-tf32" / "session"
HOSTILE = "</script><b>"


def report_of(ranks, nodes):
    summary = merge(ranks, nodes)
    return render_report(summary, make_figures(summary, ranks, nodes))


def sections(page):
    return [section.get_attribute("id") for section in page.locator("section").all()]


@pytest.mark.skipif(not DLRM.is_dir(), reason="the public traces are not in ../shared/data")
def test_real_traces_give_a_report_whose_tables_sort(browser, tmp_path):
    path = tmp_path / "dlrm.html"
    orch("analyze", DLRM, "--report", path)
    with offline_page(browser, path.as_uri(), color_scheme="dark") as page:
        assert sections(page) == ["verdict", "steps", "work", "coverage"]
        expect(page.locator(".heat")).to_have_count(8)
        expect(page.locator("#verdict")).to_contain_text(f"From {DLRM.resolve()}.")
        kernels = page.locator(".table", has_text="Kernels, in ms")
        assert column(kernels, "name")[0].startswith("ncclKernel_SendRecv")
        calls = [int(text) for text in column(kernels, "calls")]
        for order in sorted(calls, reverse=True), sorted(calls):
            kernels.get_by_role("button", name="calls").click()
            assert calls != order == [int(text) for text in column(kernels, "calls")]
        expect(kernels.locator("tbody tr:visible")).to_have_count(8)
        kernels.get_by_role("button", name="more rows").click()
        expect(kernels.locator("tbody tr:visible")).to_have_count(len(calls))
        expect(kernels).to_contain_text(f"These are the {len(calls)} costliest.")
        collectives = table_named(page, "Collectives")
        collectives.get_by_role("button", name="size").click()
        assert column(collectives, "size") == ["828 kB", "12.9 kB"]


def test_a_busy_gpu_has_its_plan_on_the_first_screen_and_a_roofline(browser, tmp_path):
    path = tmp_path / "plan.html"
    orch("analyze", TF32, "--report", path)
    summary = sdk.analyze(TF32)
    with offline_page(browser, path.as_uri()) as page:
        for text in "GPU busy", "MFU", summary.opportunities[0].title:
            expect(page.locator("#verdict").get_by_text(text).first).to_be_in_viewport()
        expect(page.locator(".roofline circle")).to_have_count(len(summary.flops.roofline.points))


@pytest.mark.slow
def test_one_slow_rank_of_1024_is_plain_to_see(browser, tmp_path):
    report = report_of(*large_session(1024, culprit=613))
    assert len(report) < 10e6
    with offline_page(browser, saved(tmp_path, report)) as page:
        expect(page.locator("h1")).to_contain_text("rank 613")
        rows = page.locator(".steps .rank")
        assert rows.count() < 32
        expect(page.locator(".rank.blamed")).to_have_text("rank 613")
        page.get_by_role("button", name="ranks 576-612").click()
        page.get_by_role("button", name="ranks 576-579").click()
        expect(rows).to_have_text([f"rank {rank}" for rank in range(576, 580)])
        assert column(page.locator(".table", has_text="GPUs, on average"), "ranks")[0] == "613"

        busy = page.locator("figure", has_text="NVML's utilisation")
        expect(page.locator("#charts")).to_contain_text("GPU of rank 613 on node-76")
        expect(busy.locator("path")).to_have_count(1)
        expect(busy.locator(".window")).to_have_count(1)
        page.get_by_label("Node", exact=True).select_option("node-3")
        expect(busy.locator("path")).to_have_count(8)


def test_the_flame_graph_zooms_and_names_stay_text(browser, tmp_path):
    ranks, nodes = large_session(8, culprit=3, slow_frame=HOSTILE)
    text = msgspec.json.encode((merge(ranks, nodes), nodes)).decode()
    for name in "node-0", "aten::mm", "Simulated GPU":
        text = text.replace(name, f"<!--<script>{HOSTILE}")
    summary, nodes = msgspec.json.decode(text, type=tuple[Summary, list[NodeDigest]])
    summary.session = SessionInfo(id="1", job=f"</title>{HOSTILE}", status="complete", url="/")
    summary.warnings.append(f"`{HOSTILE}` and \x1b[0m")
    report = render_report(summary, make_figures(summary, ranks, nodes))

    with offline_page(browser, saved(tmp_path, report)) as page:
        assert page.title() == f"</title>{HOSTILE} - orch report"
        expect(page.locator(".where")).to_have_text(f"data.py:52 in {HOSTILE}")
        for place in "#work", "#charts", "#python table":
            expect(page.locator(place)).to_contain_text(HOSTILE)
        expect(page.locator(".notes li").last).to_have_text(f"{HOSTILE} and \\x1b[0m")

        graph = page.locator(".flame")
        frame = graph.get_by_role("button", name=HOSTILE)

        def share():
            return frame.bounding_box()["width"] / graph.bounding_box()["width"]

        assert share() == pytest.approx(30 / 70, abs=0.01)
        frame.hover()
        expect(page.locator(".tooltip")).to_contain_text(
            "42.9% of the time (120 of 280 samples), against 1.43%"
        )
        frame.click()
        assert share() == pytest.approx(1)
        expect(graph.locator("b")).to_have_text(["main", "all", HOSTILE])
        graph.get_by_role("button", name="all").click()
        assert share() == pytest.approx(30 / 70, abs=0.01)
        page.locator("#flames").get_by_role("button", name="All ranks").click()
        assert share() == pytest.approx(37 / 560, abs=0.01)


def test_a_hang_shows_its_stacks_and_what_is_missing(browser, tmp_path):
    summary = Summary(
        findings=[Finding(cause="hang", cost_ms=None, ranks=[1])],
        ranks=[RankSummary(rank=1), RankSummary(rank=2, status="missing", reason="it exited")],
        stack_groups=[StackGroup(ranks=[1], stack=["a.py:1 in read", "a.py:9 in <module>"])],
    )
    with offline_page(browser, saved(tmp_path, render_report(summary))) as page:
        assert sections(page) == ["verdict", "stacks", "coverage"]
        expect(page.locator(".stack li")).to_have_text(summary.stack_groups[0].stack)
        expect(page.locator(".stakes")).to_have_count(0)
        expect(page.locator("#coverage")).to_contain_text("Rank 2 (missing): it exited")


def test_the_chart_of_a_run_marks_its_change_and_its_stall(browser, tmp_path):
    stall = sim.between(150, 151, sim.LOAD, 12_000, [1])
    run = sim.SimulatedRun(extra=sim.together(stall, sim.between(300, 999, sim.UPLOAD, 100, [0])))
    summary = Summary(history=run.advance(600).past().history())
    with offline_page(browser, saved(tmp_path, render_report(summary))) as page:
        expect(page.locator("#history figure")).to_have_count(2)
        expect(page.locator("#history .legend span")).to_have_text(["stall", "slower"])
        page.locator("#history .mark").first.hover()
        expect(page.locator(".tooltip")).to_have_text("step 150: 12.0 s lost (data loading)")


def test_a_long_window_keeps_its_one_slow_step():
    steps = list(range(10_000))
    times_ms = [500.0 if step == 7777 else 10.0 for step in steps]
    ranks = [
        RankSummary(rank=0, steps=steps, step_times_ms=times_ms, step_ms=10),
        RankSummary(rank=1, steps=steps[:100], step_times_ms=times_ms[:100], step_ms=10),
    ]
    drawn = msgspec.json.decode(msgspec.json.encode(step_map(Summary(ranks=ranks))))
    (whole,), (cut_short,) = (rank["heat"] for rank in drawn["ranks"])
    first, last = drawn["columns"][whole.index(500)]
    assert len(whole) <= 150 and first <= 7777 <= last
    assert cut_short[0] == 10 and cut_short[-1] is None


def test_a_saved_analysis_stores_its_report(tmp_path):
    traces = SyntheticJob(ranks=2, steps=2).write(tmp_path / "traces")
    sdk.analyze(traces, save=True, store=tmp_path / "store")
    assert b'id="step-map"' in sdk.Client(store=tmp_path / "store").session().read("report.html")


def test_a_report_is_never_written_over_a_trace(tmp_path):
    first, second = sorted(SyntheticJob(ranks=2, steps=2).write(tmp_path).iterdir())
    before = first.read_bytes()
    assert ".html" in orch("analyze", "--report", first, second, status=2).stderr
    assert first.read_bytes() == before
    lost = tmp_path / "no" / "report.html"
    assert str(lost) in orch("analyze", second, "--report", lost, status=2).stderr


def test_a_comparison_has_its_changes_and_a_flame_graph_of_each_side(browser, tmp_path):
    base = SyntheticJob().write(tmp_path / HOSTILE.replace("/", ""))
    candidate = SyntheticJob(device_ms={"backward": 40}).write(tmp_path / "candidate")
    sdk.compare(base, candidate, report=tmp_path / "comparison.html")

    with offline_page(browser, (tmp_path / "comparison.html").as_uri()) as page:
        expect(page.locator("h1")).to_contain_text("%: candidate, against <script><b>")
        assert "backward_kernel" in column(page.locator("table").first, "what")[0]
        expect(page.locator("#flames .legend")).to_contain_text("more than on the base")
        page.get_by_text("Operators: base").click()
        expect(page.locator("#flames .legend")).to_contain_text("more than on the candidate")


def test_a_phone_has_wide_bars_a_sign_of_more_columns_and_values_on_a_tap(browser, tmp_path):
    with offline_page(browser, saved(tmp_path, report_of(*large_session(8, 3))), **PHONE) as page:
        assert fits_the_window(page)
        assert page.locator(".phases > div").first.bounding_box()["width"] > 200
        for target, value in (
            (".heat i", "rank 0, step"),
            ("figure svg", "% at"),
            (".accounting .parts i", "useful work"),
        ):
            page.locator(target).first.scroll_into_view_if_needed()
            page.wait_for_timeout(100)
            page.locator(target).first.tap()
            expect(page.locator(".tooltip:visible")).to_contain_text(value)
        gpus = table_named(page, "The GPU over the whole trace")
        gpus.scroll_into_view_if_needed()
        expect(gpus.get_by_text("Scroll sideways")).to_be_visible()
        gpus.locator(".scroll").evaluate("scroller => scroller.scrollLeft = 9999")
        expect(gpus.get_by_text("Scroll sideways")).to_be_hidden()
        expect(gpus.locator("td").first).to_be_in_viewport()


def test_where_leads_to_its_frame_under_a_deep_model(browser, tmp_path):
    ranks, nodes = large_session(8, culprit=3)
    summary = merge(ranks, nodes)
    call = Frame("_call_impl", "/venv/lib/python3.11/site-packages/torch/nn/modules/module.py", 9)
    layer = Frame("forward", "/venv/lib/python3.11/site-packages/timm/models/vit/layer.py", 7)
    for digest in ranks:
        digest.stacks.frames += [call, layer]
        digest.stacks.stacks[0] = [0, *[4, 4, 4, 5] * 40, 1]
    report = render_report(summary, make_figures(summary, ranks, nodes))
    with offline_page(browser, saved(tmp_path, report)) as page:
        graph = page.locator(".flame")
        expect(graph.get_by_text("_call_impl")).to_have_count(0)
        expect(graph.get_by_role("button", name="backward")).to_contain_text("torch/_tensor.py:600")
        expect(graph.get_by_role("button", name="forward").first).to_contain_text(
            "timm/…/vit/layer.py:7"
        )

        page.locator(".where button").click()

        expect(graph.locator(".focus")).to_have_text("decodejob/data.py:52")
        expect(graph.locator(".focus")).to_be_in_viewport()
        page.get_by_label("All of torch's frames").check()
        expect(graph.get_by_text("_call_impl")).to_have_count(120)
        functions = page.locator(".table", has_text="Python functions")
        assert "data.py in decode" in column(functions, "function")


def test_a_stuck_loader_workers_stack_comes_first(browser, tmp_path):
    waiting = StackGroup(ranks=[1, 2], stack=["a.py:9 in train"], loader_stack=["a.py:1 in read"])
    summary = Summary(
        findings=[Finding(cause="hang", cost_ms=None, ranks=[1, 2], location="a.py:1 in read")],
        stack_groups=[waiting, StackGroup(ranks=[0], stack=["a.py:12 in train"])],
    )
    with offline_page(browser, saved(tmp_path, render_report(summary))) as page:
        titles = ["A loader worker of ranks 1-2", "Ranks 1-2", "Rank 0"]
        expect(page.locator("#stacks h3")).to_have_text(titles)
        expect(page.locator(".stack .own").first).to_have_text("a.py:1 in read")


def test_outliers_are_all_counted_and_two_ranks_are_no_number(browser, tmp_path):
    def operator(name, slow_ranks):
        ranks = np.arange(256)
        times_ms = spread(ranks, np.where(np.isin(ranks, list(slow_ranks)), 9.0, 1.0), 0)
        return OperatorSummary(name=name, rank_count=256, count=1, total_ms=1, self_ms=times_ms)

    kernels = [operator("a", {5, 201}), operator("b", {30}), operator("c", range(100, 140, 2))]
    with offline_page(browser, saved(tmp_path, render_report(Summary(kernels=kernels)))) as page:
        table = page.locator(".table")
        table.get_by_role("button", name="outliers").click()
        many, *rest = column(table, "outliers")
        assert many.endswith(" +18") and rest == ["30", "5, 201"]


def test_a_large_job_shows_each_findings_rank_its_node_and_what_failed(browser, tmp_path):
    summary = merge(large_session(128, culprit=77)[0], absent={128: ("failed", "it had no GPU")})
    for rank in summary.ranks:
        rank.node = f"node-{rank.rank // 8}"
    summary.findings.insert(0, Finding(cause="forward", cost_ms=50, ranks=list(range(16, 32))))
    with offline_page(browser, saved(tmp_path, render_report(summary))) as page:
        expect(page.locator(".finding").nth(0)).to_contain_text("node-2, node-3")
        expect(page.locator(".finding").nth(1)).to_contain_text("node-9")
        expect(page.locator("span.rank.blamed").last).to_have_text("rank 77")
        expect(page.locator(".rank.failed")).to_have_text("rank 128")
        expect(page.locator(".phases.absent")).to_have_text("failed: it had no GPU")

    summary.findings, summary.phases = [], {}
    with offline_page(browser, saved(tmp_path, render_report(summary))) as page:
        page.get_by_role("button", name="Waiting", exact=True).first.click()
        expect(page.locator(".heat i[data-tip^='rank 77,']")).to_have_count(4)


def test_a_pipeline_has_a_map_of_stages_by_replica(browser, tmp_path):
    job = pipeline(3, weight=lambda rank: 2 if rank >= 4 else 1, replicas=2)
    summary = merge(digests(6, job, groups=[(0, 1), (2, 3), (4, 5)]))
    with offline_page(browser, saved(tmp_path, render_report(summary))) as page:
        expect(page.locator("#stage-map .rank")).to_have_text(["stage 0", "stage 1", "stage 2"])
        expect(page.locator("#stage-map .rank.blamed")).to_have_text("stage 2")
        page.locator("#stage-map .heat i").last.hover()
        expect(page.locator(".tooltip")).to_contain_text("rank 5: stage 2, replica 1")
