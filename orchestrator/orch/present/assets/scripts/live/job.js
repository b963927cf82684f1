// The page of one run of a job.

const WINDOWS = {
  "the default window": {},
  "10 steps": { steps: 10 },
  "50 steps": { steps: 50 },
  "30 s": { duration_s: 30 },
  // Past 10 minutes the default samplers are the metrics, and a node with no GPU is excused.
  "15 min, metrics only": { duration_s: 900 },
};

/** `run` is a launch's name or a run id. Without it, the page takes the job's latest run. */
function jobView({ job, scope, run }) {
  const known = { live: null, stored: null, own: null };
  const isOfJob = (one) => isSameJob(one, { name: job, scope });
  const isAsked = (one) => !run || one.run === run || one.launches.includes(run);
  const label = html("span", { class: "muted" }, scope);
  const [others, history] = [html("div"), historyHolder()];

  function update(change) {
    const { live, stored, body, own: before } = Object.assign(known, change);
    if (!live) return;
    const records = stored ? [...stored.items, stored.named].filter(Boolean) : [];
    const [runs, record] = [together(live, records), records.find(isAsked)];
    const own = runs.find(isAsked) ?? runs.find((one) => record && isSameRun(one, record));
    if (!own && !stored) return show(body, muted("Loading…"));
    known.own = own;
    if (own && nameOf(own) !== run && (own.launches.length || !run)) pin(nameOf(own));
    label.replaceChildren(...dotted(scope, run && runLabel(run)));
    show(body, nowCard(own, runs));
    const rest = runs.filter((one) => one !== own);
    if (stored) show(others, otherRuns(rest, stored));
    history.follow(own);
    [running, incidents].forEach((part) => part.redraw());
    if (before && before.state !== own?.state) {
      // What failed was tried on the run as it was then.
      showProblem("");
      refreshAll();
    }
  }

  /** From now on the page is of that run alone, even once it has ended and another goes on. */
  function pin(name) {
    run = name;
    window.history.replaceState(null, "", withQuery("#job", { job, scope, run }));
  }

  const health = polled(POLL_MS.jobs, "page/jobs", (all, body) =>
    update({ live: all.filter(isOfJob), body }),
  );
  const listed = withQuery("page/runs", { job, scope, run });
  const records = followed(POLL_MS.stored, listed, (stored) => update({ stored }));
  const running = runningCards(
    (one) => one.job === job && one.scope === scope && one.run === known.own?.running?.run,
    (sessions) => starters.allow(known.own?.running, sessions),
  );
  const starters = starterButtons(() => known.own.running, running.refresh);
  const incidents = incidentList(
    { job, scope },
    (one) => one.run === run || known.own?.launches.includes(one.run),
  );
  return [
    html("div", { class: "heading" }, html("h1", {}, job), label),
    html(
      "div",
      { class: "actions" },
      starters,
      watchButton({ job, scope }),
      compareButton({ job, scope }),
    ),
    section("Now", [health, running]),
    section("History", history),
    section("Incidents", incidents),
    section("Sessions", sessionList({ job, scope })),
    section("Other runs", [records, others]),
  ];
}

function nowCard(own, runs) {
  const other = own?.running ? null : runs.find((one) => one.running);
  const next = other
    ? html(
        "p",
        {},
        "Another run of this job is running: ",
        link(runLabel(other.run), "job", placeOf(other)),
      )
    : null;
  if (!own)
    return html(
      "div",
      { class: "card" },
      "It is not running, and no record of it is stored.",
      next,
    );
  return html("div", { class: "card now" }, badge(own.state), build(account(own), {}, [next]));
}

function otherRuns(runs, { items, has_more }) {
  const last = items.at(-1);
  return [
    rowList(
      "jobs",
      runs.map((one) => runRow(one)),
      "The job has no other run on record.",
    ),
    has_more && older("runs", { job: last.name, scope: last.scope }, nameOf(last)),
  ];
}

/** Profile and Look for a hang. `target` gives the running run that they are for. */
function starterButtons(target, onStart) {
  const options = Object.keys(WINDOWS).map((name) => html("option", {}, name));
  const length = html("select", { "aria-label": "Profile for" }, options);
  const start = (path, spec) => async () => {
    const { name, scope, run } = target();
    await ask(path, { job: name, scope, run, ...spec() });
    await onStart();
  };
  const profile = actionButton(
    "Profile",
    start("v1/sessions", () => WINDOWS[length.value]),
    "primary",
  );
  const hang = actionButton(
    "Look for a hang",
    start("v1/hangs?wait=false", () => ({})),
  );
  const groups = {
    profile: html("fieldset", { disabled: "" }, profile, length),
    hang: html("fieldset", { disabled: "" }, hang),
  };
  /** Each waits only for a session of its own kind. One of metrics holds no rank. */
  function allow(running, sessions) {
    for (const [kind, group] of Object.entries(groups)) {
      group.disabled =
        !running || sessions.some((one) => one.kind === kind && one.status === "running");
    }
  }
  return Object.assign(Object.values(groups), { allow });
}

function watchButton(job) {
  const part = followed(POLL_MS.stored, withQuery("page/watched", job), (isWatched, body) => {
    const button = actionButton(isWatched ? "Stop watching" : "Watch", async () => {
      await ask("v1/watches", { ...job, off: isWatched });
      await part.refresh();
    });
    body.replaceChildren(isWatched === null ? "" : button);
  });
  return part;
}

function compareButton(job) {
  return actionButton("Compare", async () => {
    const [candidate, base] = await comparable(job);
    if (!base) {
      const error = new Error("A comparison takes two profiles of this job. Profile it again.");
      throw Object.assign(error, { hasPassed: async () => (await comparable(job)).length > 1 });
    }
    location.hash = withQuery("compare", { id: candidate.id, base: base.id });
  });
}

/** Shows the history of the run that it is told to follow: from its agents, or from the store. */
function historyHolder() {
  const holder = html("div", {}, muted("Loading…"));
  let shown = null;
  function follow(own) {
    const hasHistory = own && (!own.running || own.running.has_agent);
    const place = own && { ...placeOf(own), run: own.running ? own.run : nameOf(own) };
    const path = hasHistory ? withQuery("page/history", place) : "";
    if (path === shown) return;
    shown = path;
    holder.replaceChildren(path ? historyPart(path) : muted("No step of this run is on record."));
  }
  return Object.assign(holder, { follow });
}

function historyPart(path) {
  const finding = ([title, location, role, cost]) =>
    html("div", {}, html("b", {}, title), whereabouts(location, role), cost && html("p", {}, cost));
  return polled(POLL_MS.history, path, (history, body) => {
    const card = html(
      "div",
      { class: "card history" },
      history.findings.map(finding),
      history.remarks.map((text) => muted(text)),
      history.roles && muted(`Its roles, with their ranks: ${history.roles}.`),
    );
    if (history.accounting.length > 1)
      card.append(accountingBar("A mean step", history.accounting));
    if (history.charts) showRun(card, history.charts);
    body.replaceChildren(card);
  });
}
