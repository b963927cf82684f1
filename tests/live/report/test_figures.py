"""What a reader takes from a report: its figures, its heat, and the names beside them."""

import re

import pytest
from playwright.sync_api import expect

import orch as sdk
from orch.present.figures import make_figures
from orch.present.pages import render_report
from orch_analysis.hang.diagnose import diagnose
from orch_analysis.merge import merge
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.hang import HangCheck, RankSnapshot, ThreadSnapshot
from orch_analysis.schema.roles import RoleSummary
from orch_analysis.schema.stacks import Slice
from orch_analysis.schema.summary import ModuleTime, StackGroup, Summary
from tests.support.browser import PHONE, fits_the_window, offline_page
from tests.support.large_session import large_session
from tests.support.reports import column, recording, saved, table_named
from tests.support.sampled import SITE, frames
from tests.support.synthetic_gloo import digests, pipeline

SCREENS = pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
# The cells whose text is cut, or lies beyond the edge of the screen.
CUT = """cells => cells
    .filter(cell => cell.scrollWidth > cell.clientWidth + 1
        || cell.getBoundingClientRect().right > innerWidth)
    .map(cell => cell.textContent)"""


@pytest.fixture
def report(browser, tmp_path):
    """Opens the report of a recording, or of a summary."""

    def open_page(source, figures=None, **options):
        path = tmp_path / "report.html"
        if isinstance(source, str):
            sdk.analyze(recording(source), report=path)
        else:
            saved(tmp_path, render_report(source, figures))
        return offline_page(browser, path.as_uri(), **options)

    return open_page


def figure(text):
    return float(re.search(r"[-+]?[\d,.]*\d", text)[0].replace(",", ""))


def heats(page):
    """Each rank's mean colour, from 0 to 100."""
    cells = "row => [...row.children].map(i => parseFloat(i.style.getPropertyValue('--heat')))"
    rows = [row.evaluate(cells) for row in page.locator("#step-map .heat").all()]
    return [sum(row) / len(row) for row in rows]


@SCREENS
@pytest.mark.parametrize(("name", "busy"), [("mlp-tf32", "100%"), ("resnet-no-workers", "8%")])
def test_the_first_screen_says_how_busy_the_gpu_was(report, screen, name, busy):
    with report(name, **screen) as page:
        tile = page.locator(".vitals > div", has_text="GPU busy")
        expect(tile.locator("dd").first).to_have_text(busy)
        expect(tile).to_be_in_viewport(ratio=1)
        expect(page.locator("h1")).to_be_in_viewport(ratio=1)
        gpu = table_named(page, "The GPU over the whole trace")
        idle_ms, span_ms = (figure(column(gpu, header)[0]) for header in ("idle", "span"))
        bar = gpu.locator("td.bar").evaluate("cell => cell.style.getPropertyValue('--bar')")
        assert float(bar) == pytest.approx(idle_ms / span_ms, abs=0.01)


def test_a_fault_outside_the_window_is_said_to_be_and_the_step_adds_up(report):
    with report("llm-saves-often") as page:
        expect(page.locator(".finding")).to_contain_text("It lay outside the profiled steps")
        expect(page.locator(".vitals > div").first).to_contain_text("178 ms")
        expect(page.locator("#accounting h3")).to_have_text(
            "A mean step of 178 ms, with no profiler"
        )
        parts = page.locator("#accounting .legend span").all_text_contents()
        assert sum(map(figure, parts)) == pytest.approx(178, abs=0.5)
        expect(page.locator("#accounting")).to_contain_text("The profiled steps took only 80.2 ms")
        # It reads 2.8 GB between steps, and 19.5 GB for all that the driver has handed out.
        expect(page.locator(".vitals > div").last).to_contain_text("of 85.5 GB in use")
        captions = page.locator("figcaption", has_text=re.compile("GPU (memory|tensors)"))
        expect(captions).to_contain_text(["tensors between steps", "memory in use"])


def test_a_slow_loader_is_not_counted_as_the_captures_cost(report):
    with report("resnet-two-workers") as page:
        cost = table_named(page, "What the capture cost")
        before, during = (figure(column(cost, header)[0]) for header in ("step before", "during"))
        assert during == pytest.approx(before, rel=0.2)


def test_only_the_slow_stage_of_a_real_pipeline_is_hot(report):
    with report("pipeline-slow-stage") as page:
        first, slow, last = heats(page)
        assert slow > 90 and max(first, last) < 10


def test_stages_that_wait_stay_cold_where_their_waits_are_not_matched(report):
    summary = merge(digests(3, pipeline(3, weight=lambda rank: 3 if rank == 1 else 1)))
    for rank in summary.ranks:
        rank.wait_ms = rank.step_waits_ms = None
    with report(summary) as page:
        first, slow, last = heats(page)
        assert slow > 90 and max(first, last) < 10


def test_a_rank_that_waits_for_another_role_is_not_said_to_work(report):
    summary = merge(digests(2, pipeline(2)))
    summary.findings = [Finding(cause="role_wait", cost_ms=50, ranks=[2], role="sample")]
    summary.roles = [
        RoleSummary(name=name, ranks=ranks, busy_pct=50, lane=[1, 0], window_s=1)
        for name, ranks in (("trainer", [0, 1]), ("sample", [2]))
    ]
    with report(summary) as page:
        expect(page.locator("#step-map.waiting")).to_contain_text("any wait for another role")
        expect(page.get_by_role("button", name="Working")).to_have_count(0)


def test_a_sort_keeps_the_module_tree_and_its_fold_the_largest_rows(report):
    def module(name, depth, ms):
        return ModuleTime(
            name=name,
            depth=depth,
            count=1,
            forward_ms=ms,
            backward_ms=ms,
            device_forward_ms=None,
            device_backward_ms=None,
        )

    small = [module(f"part_{n}", 2, n / 10) for n in range(1, 21)]
    modules = [module("model", 0, 100), module("stem", 1, 21), *small]
    modules += [module("head", 1, 79), module("norm", 2, 9), module("projection", 2, 70)]
    with report(Summary(modules=modules)) as page:
        table = table_named(page, "Modules")
        assert column(table, "module", "tr:visible")[-3:] == ["head", "norm", "projection"]
        assert "part_1" not in column(table, "module", "tr:visible")
        table.get_by_role("button", name="forward").click()
        assert column(table, "module", "tr:visible")[:6] == [
            *("model", "head", "projection", "norm", "stem", "part_20")
        ]


def test_a_deep_stack_shows_the_users_frame_and_counts_what_it_folds(report):
    stack = [*(f"module.py:{n} in call" for n in range(40)), "a.py:7 in train", "a.py:9 in main"]
    group = StackGroup(ranks=[0], stack=stack, location="a.py:7 in train")
    with report(Summary(stack_groups=[group])) as page:
        expect(page.locator(".stack .own")).to_be_in_viewport()
        page.get_by_text("36 more frames").click()
        expect(page.locator(".stack li:visible")).to_have_text(stack)


def test_every_rank_that_waits_in_a_hang_is_named(report):
    def look(rank, second):
        call = f"{SITE}/torch/distributed/distributed_c10d.py:1:all_reduce"
        stack = frames(f"/app/train.py:{rank}:main", *[call] * bool(rank))
        thread = ThreadSnapshot(stack=stack, holds_gil=False, wakeups=0, cpu_ns=1)
        return RankSnapshot(rank=rank, time_ns=second * 10**9, thread=thread)

    looks = [[look(rank, second) for rank in range(10)] for second in (1000, 1020)]
    with report(diagnose(HangCheck(world_size=10, looks=looks, patience_s=None)).summary) as page:
        expect(page.locator(".finding")).to_contain_text("Ranks 7-9: waiting in 3 other places.")


@pytest.mark.parametrize(("rate_hz", "is_coloured"), [(50, False), (5000, True)])
def test_a_flame_graph_counts_its_samples_and_colours_no_noise(report, rate_hz, is_coloured):
    ranks, nodes = large_session(16, culprit=3)
    summary = merge(ranks, nodes)
    for digest in ranks:
        loading_ms = 40 if digest.rank == 3 else 30
        time_ns = {0: loading_ms * 10**6, 1: (100 - loading_ms) * 10**6}
        digest.stacks.slices = [Slice("rank", step, "", time_ns) for step in digest.stacks.steps]
        digest.stacks.rate_hz = rate_hz
    with report(summary, make_figures(summary, ranks, nodes)) as page:
        expect(page.locator("#flames")).to_contain_text(f"from {rate_hz * 4 // 10:,} samples")
        frame = page.locator(".flame").get_by_role("button", name="decode")
        assert ("--more" in frame.get_attribute("style")) == is_coloured
        assert ("within the noise" in frame.get_attribute("data-tip")) != is_coloured


@pytest.mark.parametrize("name", ["mlp-tf32", "llm-eager"])
def test_a_phone_shows_whole_names_beside_their_figures(report, name):
    with report(name, **PHONE) as page:
        for more in page.locator("button.more").all():
            more.click()
        assert fits_the_window(page)
        assert page.locator(".named td:visible").evaluate_all(CUT) == []
        kernels = column(table_named(page, "Kernels"), "name")
        assert len(set(kernels)) == len(kernels) > 5


def test_a_phone_shows_the_gpus_of_several_nodes(report):
    ranks, nodes = large_session(24, culprit=13)
    summary = merge(ranks, nodes)
    with report(summary, make_figures(summary, ranks, nodes), **PHONE) as page:
        expect(page.locator("#charts")).to_contain_text("GPU of rank 13 on node-1")
        page.get_by_label("Node", exact=True).select_option("node-2")
        expect(page.locator("figure", has_text="GPU power").locator("path")).to_have_count(8)
        assert fits_the_window(page)
        assert page.locator(".named td:visible").evaluate_all(CUT) == []


@SCREENS
def test_a_comparison_names_its_runs_and_cause_and_leads_with_the_largest(
    browser, tmp_path, screen
):
    path = tmp_path / "comparison.html"
    found = sdk.compare(recording("llm-eager"), recording("llm-empty-cache"), report=path)
    with offline_page(browser, path.as_uri(), **screen) as page:
        expect(page.locator("h1")).to_contain_text(
            re.compile(r"Slower by [\d.]+%: llm-empty-cache, against llm-eager\. .* cudaFree")
        )
        changes = table_named(page, "What changed")
        shown = list(map(figure, column(changes, "ms", "tr:visible")))
        largest = sorted((change.delta_ms for change in found.changes), key=abs, reverse=True)
        assert shown[:8] == pytest.approx(largest[:8], rel=0.01, abs=0.01) and min(shown[:8]) < 0
        assert changes.locator("td:visible").evaluate_all(CUT) == []
