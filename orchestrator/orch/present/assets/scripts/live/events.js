// The lists of incidents and of sessions. A filter has any of `job`, `scope`, `match` and `before`.

const KINDS = {
  profile: "profile",
  metrics: "metrics",
  hang: "look for a hang",
  analysis: "analysis",
};
// A crash loop adds a note for each crash.
const NOTES_SHOWN = 2;

const kindOf = (incident) => incident.kind.replace("_", " ");

function older(noun, filter, before) {
  return html("p", { class: "more" }, link(`Older ${noun}`, noun, { ...filter, before }));
}

function whenNone(noun, { job, match, before }, otherwise) {
  if (before) return `There is no older ${noun}.`;
  return match
    ? `No ${noun} is of a job with “${match}” in its name.`
    : job
      ? `This job has no ${noun}.`
      : otherwise;
}

/** The incident's finding, which leads to its report, and its line. */
function incidentFinding(incident) {
  const [first] = incident.findings;
  if (!first) return html("p", {}, `A ${kindOf(incident)} is being explained.`);
  const title = first.title || `A ${kindOf(incident)}.`;
  return [
    html("p", {}, incident.session ? link(title, "report", { id: incident.session }) : title),
    whereabouts(first.location, first.role),
  ];
}

/** Where the steps of a slowdown are compared with those before it. That needs no capture. */
function changeOf({ kind, job, scope, run, since_step, closed }) {
  return kind === "slowdown" && since_step
    ? { job, scope, run, step: since_step, until: closed }
    : null;
}

function incidentRow(incident, filter) {
  const notes = incident.notes.map((note) => muted(note));
  const folded = notes.length > NOTES_SHOWN + 1 ? notes.splice(0, notes.length - NOTES_SHOWN) : [];
  const change = changeOf(incident);
  const before = change && `Compare with the steps before ${change.step.toLocaleString("en-US")}`;
  return [
    moment(incident.opened),
    owner(incident, filter.job),
    html(
      "span",
      { class: "state" },
      badge(incident.closed ? "closed" : "open"),
      ` ${kindOf(incident)}`,
    ),
    html(
      "div",
      { class: "what" },
      incidentFinding(incident),
      folded.length > 0 &&
        html("details", {}, html("summary", {}, `${folded.length} earlier notes`), folded),
      notes,
      change && html("p", {}, link(before, "change", change)),
    ),
  ];
}

/** With `isOwn`, the incidents of a job's other runs are set apart. */
function incidentList(filter, isOwn = () => true) {
  const rows = (some, none) =>
    rowList(
      "events",
      some.map((one) => incidentRow(one, filter)),
      none,
    );
  const path = withQuery("page/incidents", filter);
  return polled(POLL_MS.jobs * 2, path, ({ items, has_more }, body) => {
    const others = items.filter((one) => !isOwn(one));
    const none = others.length
      ? `This run has none${has_more ? " among the job's newest" : ""}.`
      : whenNone("incident", filter, "No incident is on record. Watched jobs get them.");
    show(
      body,
      rows(items.filter(isOwn), none),
      others.length > 0 && [html("h3", {}, "Of the job's other runs"), rows(others)],
      has_more && older("incidents", filter, items.at(-1).id),
    );
  });
}

/** Earlier releases stored no headline, and theirs may be that there is no verdict. */
const headline = (session) => session.verdict ?? (session.has_report ? "Open its report" : "");

function sessionRow(session, filter) {
  const { id, has_report, step_ms, reason } = session;
  return [
    html("span", {}, moment(session.created), html("code", { class: "id" }, id)),
    owner(session, filter.job),
    html(
      "span",
      { class: "state" },
      badge(session.status),
      html("small", {}, dotted(KINDS[session.kind], step_ms && `${number(step_ms)} ms`)),
    ),
    html(
      "div",
      { class: "what" },
      html("p", {}, has_report ? link(headline(session), "report", { id }) : headline(session)),
      reason && muted(reason),
    ),
  ];
}

function sessionList(filter) {
  const none = whenNone("session", filter, "No session is stored yet.");
  return polled(POLL_MS.stored, withQuery("page/stored", filter), ({ items, has_more }, body) =>
    show(
      body,
      rowList(
        "events",
        items.map((one) => sessionRow(one, filter)),
        none,
      ),
      has_more && older("sessions", filter, items.at(-1).id),
    ),
  );
}
