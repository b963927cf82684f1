// The pieces that the live page's views are made of.

const POLL_MS = { running: 1000, jobs: 3000, stored: 10_000, history: 20_000, failed: 3000 };
// UTC, as in reports, in the terminal, and in the ids of sessions and launches.
const MOMENT = new Intl.DateTimeFormat([], {
  dateStyle: "medium",
  timeStyle: "long",
  hourCycle: "h23",
  timeZone: "UTC",
});

const muted = (...text) => html("p", { class: "muted" }, text);
const link = (label, view, parameters) =>
  html("a", { href: withQuery(`#${view}`, parameters) }, label);
const badge = (text) => html("span", { class: `status ${text.replace(" ", "-")}` }, text);
const dotted = (...parts) =>
  parts.filter(Boolean).flatMap((part, n) => (n ? [" · ", part] : [part]));
const holds = (name, text = "") => name.toLowerCase().includes(text.toLowerCase());
const refreshAll = () => dispatchEvent(new Event("refresh"));

function moment(time) {
  const date = new Date(time);
  const local = `${date.toLocaleString()} in your time zone`;
  return html("time", { datetime: time, "data-tip": local }, MOMENT.format(date));
}

/** `run` is a run id, or a launch's name, which ends in one. */
const runLabel = (run) => `run ${run.split("-").at(-1)}`;

/** Says whose row it is. The job's name is left out on that job's own page. */
function owner({ job, scope, run }, isJobKnown) {
  const place = { job, scope, run };
  const label = run && runLabel(run);
  if (isJobKnown) return html("span", { class: "owner" }, label && link(label, "job", place));
  return html("span", { class: "owner" }, link(job, "job", place), html("small", {}, label));
}

/** A finding's line in the code, and the role of its ranks. */
function whereabouts(location, role) {
  const parts = dotted(location && html("code", {}, location), role && `role ${role}`);
  return parts.length ? html("p", { class: "where" }, parts) : null;
}

function section(title, body, ...beside) {
  return html(
    "section",
    {},
    html("div", { class: "heading" }, html("h2", {}, title), beside),
    body,
  );
}

/** Draws `path` now and again while it is on the page. A failure shows until it next succeeds. */
function polled(everyMs, path, draw, meanwhile = muted("Loading…")) {
  const problem = html("p", { class: "notice", hidden: "" });
  const body = html("div", {}, meanwhile);
  const part = html("div", {}, problem, body);
  let [shown, dueAt, asked] = [null, 0, 0];
  async function refresh() {
    if (!part.isConnected) return removeEventListener("refresh", refresh);
    // An answer that a later request has overtaken is dropped.
    const own = ++asked;
    try {
      const text = await (await ask(path.call ? path() : path)).text();
      if (!part.isConnected || own !== asked) return;
      if (shown === null) body.replaceChildren();
      if (text !== shown) draw(JSON.parse(text), body);
      [shown, problem.hidden, body.hidden, body.className] = [text, true, false, ""];
      dueAt = performance.now() + everyMs;
    } catch (error) {
      if (own !== asked) return;
      [problem.textContent, problem.hidden] = [error.message, error.status === 0];
      [body.hidden, body.className] = [shown === null || !body.querySelector(".card"), "stale"];
      dueAt = 0;
    }
  }
  addEventListener("refresh", refresh);
  setTimeout(async () => {
    for (; part.isConnected; await pause(Math.min(everyMs, POLL_MS.failed))) {
      if (!document.hidden && (everyMs <= POLL_MS.failed || performance.now() >= dueAt))
        await refresh();
    }
  });
  const redraw = () => shown !== null && draw(JSON.parse(shown), body);
  return Object.assign(part, { refresh, redraw });
}

/** Hands `path` to `take` now and again, and shows nothing but a failure. */
const followed = (everyMs, path, take) => polled(everyMs, path, take, null);

/** Replaces only what differs, so that a poll takes no link from under the pointer. */
function patch(old, fresh) {
  if (old.open) fresh.open = true;
  if (old.isEqualNode(fresh)) return;
  const isAlike = old.cloneNode().isEqualNode(fresh.cloneNode());
  if (!isAlike || old.childNodes.length !== fresh.childNodes.length) return old.replaceWith(fresh);
  const freshChildren = [...fresh.childNodes];
  [...old.childNodes].forEach((child, index) => patch(child, freshChildren[index]));
}

function show(body, ...content) {
  const fresh = html("div", {}, content);
  body.firstChild ? patch(body.firstChild, fresh) : body.append(fresh);
}

function rowList(kind, rows, whenEmpty) {
  if (!rows.length) return muted(whenEmpty);
  return html(
    "ul",
    { class: `card rows ${kind}` },
    rows.map((cells) => html("li", {}, cells)),
  );
}

/** A double click counts once, and the button is off until its action is over. */
function actionButton(label, action, style = null) {
  const onclick = async (event) => {
    if (event.detail > 1) return;
    showProblem("");
    button.disabled = true;
    await action().catch(showFailure);
    button.disabled = false;
  };
  const button = html("button", { class: style, onclick }, label);
  return button;
}

/** Sandboxed, so that a stored page cannot reach the token. */
function framed(title, path) {
  const holder = html("div", { class: "framed" }, muted("Loading…"));
  async function load() {
    try {
      const srcdoc = await (await ask(path)).text();
      holder.replaceChildren(html("iframe", { title, sandbox: "allow-scripts", srcdoc }));
    } catch (error) {
      holder.replaceChildren(html("p", { class: "notice" }, error.message));
      // A comparison that was refused for too few steps may have them later, but is costly to try.
      do await pause(error.status === 400 ? POLL_MS.history : POLL_MS.failed);
      while (document.hidden && holder.isConnected);
      if (holder.isConnected) load();
    }
  }
  load();
  return holder;
}
