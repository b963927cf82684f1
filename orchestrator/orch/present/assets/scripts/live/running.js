// The sessions that are being recorded, with their charts.

const ACTIVITIES = {
  profile: "Profiling",
  metrics: "Recording the metrics of",
  hang: "Looking for a hang in",
};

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
        refreshAll();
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

function runningCard({ id, job, run, kind }, pickNode) {
  const state = html("span", { class: "muted" });
  const picker = html("span");
  const charts = html("div");
  const stop = actionButton("Stop", () => ask(`v1/sessions/${id}/stop`, {}));
  const title = html("h3", {}, `${ACTIVITIES[kind]} ${job}`);
  const heading = html(
    "div",
    { class: "heading" },
    stop,
    title,
    run && html("span", { class: "muted" }, runLabel(run)),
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
