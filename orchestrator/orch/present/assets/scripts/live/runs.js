// Lists of runs. Those that run come from the controller, and those that have ended from the store.

const SPARK = { width: 160, height: 32 };
const SAME_START_MS = 2000;
const GONE = { state: "ended", detail: "It is on no node now.", running: null, incidents: [] };

/** A launch's name tells it from a restart with the same run id. */
const nameOf = (health) => health.launches[0] ?? health.run;
const placeOf = (health) => ({ job: health.name, scope: health.scope, run: nameOf(health) });
const isSameJob = (one, other) => one.name === other.name && one.scope === other.scope;

function isSameRun(one, other) {
  if (!isSameJob(one, other)) return false;
  if (one.launches.some((name) => other.launches.includes(name))) return true;
  // A running run's record can have another name, or have one before the controller gives it any.
  const isOver = [one, other].some(({ state }) => state === "ended" || state === "failed");
  const apartMs =
    one.started && other.started ? new Date(one.started) - new Date(other.started) : 0;
  return one.run === other.run && !isOver && Math.abs(apartMs) <= SAME_START_MS;
}

/** A record says how a run ended, which a controller that was started since does not know. */
function withRecord(health, stored) {
  const record = !health.running && stored.find((one) => isSameRun(health, one));
  if (!record || record.state === "unknown") return health;
  const isFailed = health.state === "failed" && record.state !== "failed";
  return isFailed ? health : { ...record, incidents: health.incidents };
}

function sparkline(run) {
  const known = run?.values.step?.filter((ms) => ms !== null) ?? [];
  const box = { class: "spark", viewBox: `0 0 ${SPARK.width} ${SPARK.height}`, role: "img" };
  if (!known.length) return svg("svg", box);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const x = (time) => 1 + (time / run.time_s.at(-1)) * (SPARK.width - 2);
  const y = (ms) => SPARK.height - 1 - (ms / high) * (SPARK.height - 4);
  const tip = `Steps of ${number(low)} to ${number(high)} ms over ${timeLabel(run.time_s.at(-1))}`;
  const line = linePath({ ...run, colour: "var(--line-0)" }, run.values.step, x, y);
  return svg("svg", { ...box, "aria-label": tip, "data-tip": tip }, line);
}

function paceOf({ running, state }) {
  if (!running) return [];
  const { ranks, nodes, roles, step, step_ms, lost_pct } = running;
  const where = nodes.length > 1 ? ` on ${short(nodes.length)} nodes` : "";
  const members = roles.map((role) => `${short(role.ranks.length)} ${role.name}`).join(" + ");
  return [
    `${short(ranks.length)} rank${ranks.length > 1 ? "s" : ""}${where}`,
    roles.some((role) => role.name !== "trainer") && members,
    step && `step ${step.toLocaleString("en-US")}`,
    // A job that has stopped has no pace, whatever its last steps took.
    step_ms && state !== "no steps" && state !== "idle" && `${number(step_ms)} ms a step`,
    lost_pct >= 1 && `${Math.round(lost_pct)}% of recent time lost`,
  ];
}

/** What a run is doing or how it ended, and its open incidents. */
function account(health, next = null) {
  const { started, incidents, detail } = health;
  const titles = incidents.map((one) => one.findings[0]?.title).filter(Boolean);
  // A crash's incident has the same sentence, with a link.
  const rest = titles.reduce((text, title) => text.replace(title, ""), detail).trim();
  return html(
    "div",
    { class: "what" },
    rest && html("p", {}, `${rest} `, next),
    incidents.map(incidentFinding),
    muted(dotted(...paceOf(health))),
    started && html("small", {}, "Started ", moment(started)),
  );
}

function runRow(health, pace = null) {
  const place = placeOf(health);
  const name = html("b", {}, link(health.name, "job", place));
  return [
    html("span", {}, name, html("small", {}, dotted(health.scope, runLabel(health.run)))),
    html("span", { class: "state" }, badge(health.state)),
    account(health, health.state === "no steps" && link("Look for a hang", "job", place)),
    sparkline(pace),
  ];
}

/** Returns the rows to show next. Each keeps its place, and a new one joins at the end. */
function keepPlaces(rows, found) {
  const fresh = new Set(found);
  function take(isIt) {
    const one = [...fresh].find(isIt);
    fresh.delete(one);
    return one;
  }
  const isStillUnnamed = (row, one) =>
    !row.launches.length && isSameJob(row, one) && row.run === one.run;
  const same = rows.map((row) => take((one) => isSameRun(row, one) || isStillUnnamed(row, one)));
  // A restart takes the row of the run that it follows.
  const kept = rows.map(
    (row, n) =>
      same[n] ?? take((one) => isSameJob(row, one)) ?? (row.running ? { ...row, ...GONE } : row),
  );
  return [...kept, ...fresh];
}

/** Returns the controller's runs, and then the stored ones of which `isKnown` finds none before. */
function together(live, stored, isKnown = isSameRun) {
  const runs = live.map((one) => withRecord(one, stored));
  for (const record of stored) if (!runs.some((one) => isKnown(one, record))) runs.push(record);
  return runs;
}

/** The running jobs, and each other job's last run. For a filter with a job, all its runs. */
function jobList(filter) {
  const { job, scope, match, before } = filter;
  const isWanted = (one) =>
    holds(one.name, match) && (!job || isSameJob(one, { name: job, scope }));
  const start = "No job is running. Start one with: orch run --job NAME -- COMMAND";
  const known = { live: null, stored: { items: [], has_more: false }, paces: {}, rows: [] };
  function update(change) {
    const { live, stored, paces, body } = Object.assign(known, change);
    if (!live) return;
    const isOnPage = (one) => !before || stored.items.some((record) => isSameRun(one, record));
    const wanted = live.filter(isWanted).filter(isOnPage);
    known.rows = keepPlaces(
      known.rows,
      together(wanted, stored.items, job ? isSameRun : isSameJob),
    );
    const rows = known.rows.map((one) => runRow(one, one.running && paces[one.run]));
    show(
      body,
      rowList("jobs", rows, whenNone("run", filter, start)),
      stored.has_more && older("runs", filter, nameOf(stored.items.at(-1))),
    );
  }
  const running = (runs) => String(runs.filter((one) => one.running).map(nameOf));
  const jobs = polled(POLL_MS.jobs, "page/jobs", (live, body) => {
    const hasChanged = known.live && running(known.live) !== running(live);
    update({ live, body });
    if (hasChanged) [lines, records].forEach((part) => part.refresh());
  });
  const records = followed(POLL_MS.history, withQuery("page/runs", filter), (stored) =>
    update({ stored }),
  );
  const lines = followed(POLL_MS.history, "page/paces", (paces) => update({ paces }));
  lines.hidden = true;
  return [jobs, records, lines];
}
