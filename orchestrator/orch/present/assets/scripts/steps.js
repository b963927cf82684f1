// Ranks down the page: a heat map of their steps, and beside it a mean step by phase.

const MAX_ROWS = 32;
const GROUPS = 16;
// The colours span at least this share of a step, so that noise does not look like a fault.
const LEAST_RANGE = 0.25;
// The phases before communication.
const WORK_PHASES = 5;

function showSteps(container, steps) {
  const longest = Math.max(...steps.ranks.map((rank) => rank.step_ms));
  const view = { measure: 0, ranks: steps.ranks };
  const grid = html("div", { class: "steps" });
  const scale = html("div", { class: "scale" });
  const back = html("button", { onclick: () => draw({ ranks: steps.ranks }) }, "All ranks");
  const hint = html("p", { class: "note" });

  function draw(change) {
    const { measure, ranks } = Object.assign(view, change);
    const [low, high] = heatRange(steps, measure, longest);
    const rows = rowsOf(ranks);
    const name = steps.measures[measure];
    container.classList.toggle("waiting", name === "Waiting" || (steps.has_roles && name !== "Working"));
    grid.style.setProperty("--row", rows.length > 8 ? "17px" : "26px");
    grid.replaceChildren(
      ...rows.flatMap((row) => [
        rowLabel(row, () => draw({ ranks: row })),
        heatStrip(row, steps, measure, low, high),
        phaseBar(row, steps.phases, longest),
      ]),
      html("span"),
      stepAxis(steps.columns),
    );
    scale.replaceChildren(number(low), html("i"), `${number(high)} ms`);
    back.hidden = ranks === steps.ranks;
    hint.textContent = heatNote(steps, measure, rows.length < ranks.length);
  }

  const measures = choices(steps.measures, (measure) => draw({ measure }));
  const key = steps.phases.map((name, index) => legendItem(`var(--phase-${index})`, name));
  const shownKey = key.filter((_, index) => steps.ranks.some((rank) => rank.phases[index]));
  container.replaceChildren(
    html(
      "div",
      { class: "steps heads" },
      html("span", {}, back),
      html("div", { class: "toolbar" }, steps.measures.length > 1 && measures, scale),
      html("div", { class: "legend" }, shownKey),
    ),
    grid,
    hint,
  );
  draw({});
}

/** A row for each rank, or in a large job for each range of ranks between those that stand out. */
function rowsOf(ranks) {
  if (ranks.length <= MAX_ROWS) return ranks.map((rank) => [rank]);
  const size = 2 ** Math.ceil(Math.log2(ranks.length / GROUPS));
  const rows = [];
  ranks.forEach((rank, index) => {
    if (index % size === 0 || rank.apart || ranks[index - 1].apart) rows.push([]);
    rows.at(-1).push(rank);
  });
  return rows;
}

function rowName(row) {
  return row.length > 1 ? `ranks ${row[0].rank}-${row.at(-1).rank}` : `rank ${row[0].rank}`;
}

function rowLabel(row, open) {
  const failed = row.filter((rank) => rank.problem);
  const style = `rank ${row.some((rank) => rank.blamed) ? "blamed" : ""} ${failed.length ? "failed" : ""}`;
  const tip = [row[0].node, ...failed.map((rank) => rank.problem)].filter(Boolean).join("\n");
  return row.length > 1
    ? html("button", { class: style, onclick: open }, rowName(row))
    : html("span", { class: style, "data-tip": tip }, rowName(row));
}

function heatRange(steps, measure, longest) {
  const values = steps.ranks.flatMap((rank) => rank.heat[measure]).filter((ms) => ms !== null);
  const low = values.reduce((a, b) => Math.min(a, b));
  return [low, values.reduce((a, b) => Math.max(a, b), low + LEAST_RANGE * longest)];
}

function heatStrip(row, steps, measure, low, high) {
  const sign = steps.measures[measure] === "Waiting" ? -1 : 1;
  const cells = steps.columns.map(([first, last], column) => {
    const ms = (rank) => rank.heat[measure][column];
    const [worst] = row.filter((rank) => ms(rank) !== null).sort((a, b) => sign * (ms(b) - ms(a)));
    const when = first === last ? `step ${first}` : `steps ${first}-${last}`;
    if (!worst) {
      return html("i", { class: "absent", "data-tip": `${rowName(row)}, ${when}\nNot measured` });
    }
    return html("i", {
      style: `--heat: ${percent((ms(worst) - low) / (high - low || 1))}`,
      "data-tip": `rank ${worst.rank}, ${when}\n${steps.measures[measure]}: ${number(ms(worst))} ms`,
    });
  });
  return html("div", { class: `heat ${cells.length > 60 ? "dense" : ""}` }, cells);
}

function phaseBar(row, names, longest) {
  const timed = row.filter((rank) => rank.step_ms);
  if (!timed.length) return html("div", { class: "phases absent" }, row[0].problem);
  const mean = (value) => timed.reduce((sum, rank) => sum + value(rank), 0) / timed.length;
  const parts = names.map((name, index) => {
    const ms = mean((rank) => rank.phases[index]);
    return html("i", {
      style: `width: ${percent(ms / longest)}; background: var(--phase-${index})`,
      "data-tip": `${rowName(row)}\n${name}: ${number(ms)} ms a step`,
    });
  });
  const total = `${number(mean((rank) => rank.step_ms))} ms`;
  return html("div", { class: "phases" }, html("div", {}, parts), html("span", {}, total));
}

function stepAxis(columns) {
  const ends = new Set([columns[0][0], columns.at(-1)[1]]);
  return html(
    "div",
    { class: "axis" },
    [...ends].map((step) => html("span", {}, `step ${step}`)),
  );
}

function heatNote(steps, measure, grouped) {
  const notes = {
    Working: "Working is the step less the time stood still in communication. A slow rank works longest.",
    Waiting: "Waiting is for other ranks to arrive. A slow rank waits least.",
    "Whole step": "Ranks that synchronise all take about as long, whichever of them is slow.",
  };
  const binned = steps.columns.some(([first, last]) => first !== last);
  return [
    steps.ranks.length > 1 ? notes[steps.measures[measure]] : "",
    steps.has_roles
      ? "A step here is one update, with any wait for another role. Roles shows who works."
      : "",
    binned ? "A cell shows the highest of its steps." : "",
    grouped
      ? "In a range of ranks, a cell shows the slowest and a bar the mean. Click one to open it."
      : "",
  ].join(" ");
}

/** A pipeline: a row for each stage, and in it a cell for each replica. */
function showStages(container, steps) {
  const stages = Map.groupBy(
    steps.ranks.filter((rank) => rank.stage !== null),
    (rank) => rank.stage,
  );
  const work = (rank) => rank.phases.slice(0, WORK_PHASES).reduce((sum, ms) => sum + ms);
  const high = Math.max(...steps.ranks.map(work));
  const low = Math.min(...[...stages.values()].flat().map(work), high * (1 - LEAST_RANGE));
  const cell = (rank, replica) =>
    html("i", {
      style: `--heat: ${percent((work(rank) - low) / (high - low))}`,
      "data-tip": `rank ${rank.rank}: stage ${rank.stage}, replica ${replica}\n${number(work(rank))} ms of work a step`,
    });
  const rows = [...stages]
    .sort(([a], [b]) => a - b)
    .flatMap(([stage, ranks]) => [
      html(
        "span",
        { class: `rank ${ranks.some((rank) => rank.blamed) ? "blamed" : ""}` },
        `stage ${stage}`,
      ),
      html("div", { class: `heat ${ranks.length > 60 ? "dense" : ""}` }, ranks.map(cell)),
    ]);
  const scale = html("div", { class: "scale" }, number(low), html("i"), `${number(high)} ms`);
  container.replaceChildren(
    html(
      "div",
      { class: "toolbar" },
      html("h3", {}, "Work in a step, by stage and replica"),
      scale,
    ),
    html("div", { class: "steps stages" }, rows),
    html("p", { class: "note" }, "A hot row is a heavy stage, and a hot cell is a slow rank."),
  );
}
