// The whole run: its usual step time with changes and stalls marked, and its memory.

const RUN_METRICS = [
  ["step", "Usual step time", "ms"],
  ["host", "Host memory, the most on any rank", "GB"],
  ["gpu", "GPU tensors between steps", "GB"],
];
const MARK_COLOURS = {
  recurring: "var(--line-7)",
  faster: "var(--line-1)",
  stall: "var(--line-2)",
  slower: "var(--blame)",
};
const RECURRING_TICK = 10;

function showRun(container, run) {
  const line = { ...run, name: "The job", alone: true, colour: "var(--line-0)" };
  const span = [0, Math.max(run.time_s.at(-1), ...run.marks.map(([time]) => time), 0.1)];
  const marks = (x) => run.marks.map(([time, kind, text]) => runMark(x(time), kind, text));
  const figures = RUN_METRICS.filter(([column]) => run.values[column]).map((metric) =>
    chart(metric, [line], span, null, metric[0] === "step" ? marks : undefined),
  );
  const legend = Object.entries(MARK_COLOURS)
    .filter(([kind]) => run.marks.some((mark) => mark[1] === kind))
    .map(([kind, colour]) => legendItem(colour, kind));
  container.append(
    html("div", { class: "legend" }, legend),
    html("div", { class: "charts wide" }, figures),
  );
}

/** What recurs can strike hundreds of times, so it gets only a tick on the axis. */
function runMark(x, kind, text) {
  const height = kind === "recurring" ? RECURRING_TICK : PLOT.bottom - PLOT.top;
  const place = { x: x - 0.75, y: PLOT.bottom - height, width: 1.5, height };
  return svg("rect", { ...place, class: "mark", fill: MARK_COLOURS[kind], "data-tip": text });
}
