// The pieces that the live page's views are made of.

const POLL_MS = { running: 1000, jobs: 3000, stored: 10_000, history: 20_000 };
const MOMENT = new Intl.DateTimeFormat([], {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
});
const SPARK = { width: 160, height: 32 };

const muted = (...text) => html("p", { class: "muted" }, text);
const link = (label, view, parameters) =>
  html("a", { href: withQuery(`#${view}`, parameters) }, label);
const moment = (time) => html("time", { datetime: time }, MOMENT.format(new Date(time)));
const jobLink = (job, scope) => link(job, "job", { job, scope });
const badge = (text) => html("span", { class: `status ${text.replace(" ", "-")}` }, text);

function section(title, body, ...beside) {
  return html(
    "section",
    {},
    html("div", { class: "heading" }, html("h2", {}, title), beside),
    body,
  );
}

/** Draws `path` now and again while it is on the page. A failure shows until it next succeeds. */
function polled(everyMs, path, draw) {
  const problem = html("p", { class: "notice", hidden: "" });
  const body = html("div", {}, muted("Loading…"));
  const part = html("div", {}, problem, body);
  let shown = null;
  async function refresh() {
    if (!part.isConnected) return removeEventListener("refresh", refresh);
    try {
      const text = await (await ask(path.call ? path() : path)).text();
      if (!part.isConnected) return;
      if (shown === null) body.replaceChildren();
      if (text !== shown) draw(JSON.parse(text), body);
      [shown, problem.hidden, body.hidden, body.className] = [text, true, false, ""];
    } catch (error) {
      [problem.textContent, problem.hidden] = [error.message, error instanceof Unanswered];
      [body.hidden, body.className] = [shown === null || !body.querySelector(".card"), "stale"];
    }
  }
  addEventListener("refresh", refresh);
  setTimeout(async () => {
    for (; part.isConnected; await pause(everyMs)) if (!document.hidden) await refresh();
  });
  return Object.assign(part, { refresh });
}

/** Replaces only what differs, so that a poll takes no link from under the pointer. */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const isAlike = old.cloneNode().isEqualNode(fresh.cloneNode());
  if (!isAlike || old.childNodes.length !== fresh.childNodes.length) return old.replaceWith(fresh);
  const freshChildren = [...fresh.childNodes];
  [...old.childNodes].forEach((child, index) => patch(child, freshChildren[index]));
}

function showRows(body, kind, rows, whenEmpty) {
  const list = html(
    "ul",
    { class: `card rows ${kind}` },
    rows.map((cells) => html("li", {}, cells)),
  );
  const fresh = rows.length ? list : muted(whenEmpty);
  body.firstChild ? patch(body.firstChild, fresh) : body.append(fresh);
}

/** A double click counts once, and the button is off until its action is over. */
function actionButton(label, action, style = null) {
  const onclick = async (event) => {
    if (event.detail > 1) return;
    showProblem("");
    button.disabled = true;
    await action().catch((error) => isSignedIn() && showProblem(error.message));
    button.disabled = false;
  };
  const button = html("button", { class: style, onclick }, label);
  return button;
}

/** Sandboxed, so that a stored page cannot reach the token. */
function framed(title, path) {
  const holder = html("div", { class: "framed" }, muted("Loading…"));
  async function load() {
    if (holder.querySelector("iframe")) return;
    try {
      const srcdoc = await (await ask(path)).text();
      holder.replaceChildren(html("iframe", { title, sandbox: "allow-scripts", srcdoc }));
    } catch (error) {
      holder.replaceChildren(html("p", { class: "notice" }, error.message));
      addEventListener("refresh", () => holder.isConnected && load(), { once: true });
    }
  }
  load();
  return holder;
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
  if (!running) return "";
  const parts = [`${short(running.ranks.length)} rank${running.ranks.length > 1 ? "s" : ""}`];
  if (running.roles.length > 1) parts.push(running.roles.map((role) => `${role.ranks.length} ${role.name}`).join(" + "));
  if (running.nodes.length > 1) parts[0] += ` on ${short(running.nodes.length)} nodes`;
  if (running.step) parts.push(`step ${running.step.toLocaleString("en-US")}`);
  // A job that has stopped has no pace, whatever its last steps took.
  if (running.step_ms && state !== "no steps") parts.push(`${number(running.step_ms)} ms a step`);
  if (running.lost_pct >= 1) parts.push(`${Math.round(running.lost_pct)}% of recent time lost`);
  return parts.join(" · ");
}

function incidentLink({ findings, session, kind }) {
  const title = findings[0]?.title ?? `A ${kind.replace("_", " ")} is being explained.`;
  return findings.length && session ? link(title, "report", { id: session }) : title;
}

function incidentList(filter) {
  const row = (incident) => [
    moment(incident.opened),
    html("span", {}, filter.job ? null : jobLink(incident.job, incident.scope)),
    html(
      "span",
      {},
      badge(incident.closed ? "closed" : "open"),
      ` ${incident.kind.replace("_", " ")}`,
    ),
    html(
      "div",
      { class: "what" },
      incidentLink(incident),
      incident.notes.map((note) => muted(note)),
    ),
  ];
  return polled(POLL_MS.jobs * 2, withQuery("page/incidents", filter), (incidents, body) =>
    showRows(
      body,
      "events",
      incidents.map(row),
      "No incident is on record. Watched jobs get them.",
    ),
  );
}

function sessionList(filter) {
  const row = (session) => {
    const verdict = session.verdict ?? (session.status === "complete" ? "No finding." : "");
    const pace = session.step_ms ? ` ${number(session.step_ms)} ms` : "";
    return [
      html("span", {}, moment(session.created), html("code", {}, session.id)),
      html("span", {}, filter.scope ? null : jobLink(session.job, session.scope)),
      html("span", {}, badge(session.status), pace),
      html(
        "div",
        { class: "what" },
        session.has_report ? link(verdict, "report", { id: session.id }) : verdict,
      ),
    ];
  };
  const none = filter.job ? "No session of that job is stored." : "No session is stored yet.";
  return polled(
    POLL_MS.stored,
    withQuery("page/stored", filter),
    ({ sessions, has_more }, body) => {
      showRows(body, "events", sessions.map(row), none);
      body.children[1]?.remove();
      if (has_more)
        body.append(link("Older sessions", "sessions", { ...filter, before: sessions.at(-1).id }));
    },
  );
}

/** A card for each open session that `wanted` accepts. `onPoll` gets them after each change. */
function runningCards(wanted, onPoll = () => {}) {
  const cards = new Map();
  let node = "";
  return polled(
    POLL_MS.running,
    () => withQuery("page/running", { node }),
    (all, body) => {
      const sessions = all.filter(wanted);
      for (const [id, card] of cards) {
        if (sessions.some((session) => session.id === id)) continue;
        card.element.remove();
        cards.delete(id);
        dispatchEvent(new Event("refresh"));
      }
      for (const session of sessions) {
        if (!cards.has(session.id)) {
          cards.set(
            session.id,
            runningCard(session, (picked) => (node = picked)),
          );
          body.append(cards.get(session.id).element);
        }
        cards.get(session.id).update(session);
      }
      onPoll(sessions);
    },
  );
}

function runningCard({ id, job, kind }, pickNode) {
  const state = html("span", { class: "muted" });
  const picker = html("span");
  const charts = html("div");
  const stop = actionButton("Stop", () => ask(`v1/sessions/${id}/stop`, {}));
  const title = html("h3", {}, `${kind === "hang" ? "Looking for a hang in" : "Profiling"} ${job}`);
  const heading = html(
    "div",
    { class: "heading" },
    stop,
    title,
    html("code", {}, id),
    state,
    picker,
  );
  function update(session) {
    state.textContent = progressOf(session);
    if (session.nodes.length > 1 && !picker.firstChild) {
      picker.append(nodePicker(session.nodes, "The first nodes", pickNode));
    }
    // The last readings stay while the session is merged.
    if (session.charts.sources.length) drawCharts(charts, session.charts, "");
  }
  return { element: html("div", { class: "card running" }, heading, charts), update };
}

function progressOf({ status, detail, steps, steps_done, left_s }) {
  if (status !== "running" || detail) return detail ?? status;
  if (left_s !== null) return `${timeLabel(Math.ceil(left_s))} left`;
  return steps && steps_done !== null ? `${steps - steps_done} of ${steps} steps left` : status;
}
