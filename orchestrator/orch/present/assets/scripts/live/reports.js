// The views that show a report or a comparison in a frame.

const PICKER_TEXT = 70;

function reportView({ id }) {
  const session = encodeURIComponent(id);
  return [sessionBar(id, "report"), framed("Report", `v1/sessions/${session}/files/report.html`)];
}

function compareView({ id, ...base }) {
  const path = withQuery(`page/comparison/${encodeURIComponent(id)}`, base);
  return [sessionBar(id, "compare", base), framed("Comparison", path)];
}

/** A slowdown's steps beside those before it, from the run's history. */
function changeView(change) {
  const { job, scope, run, step } = change;
  const what = `From step ${Number(step).toLocaleString("en-US")} on, against the steps before`;
  return [
    html(
      "div",
      { class: "heading" },
      whose({ job, scope, run }),
      html("span", { class: "muted" }, what),
    ),
    framed("Comparison", withQuery("page/change", change)),
  ];
}

function whose({ job, scope, run }) {
  const name = html("b", {}, link(job, "job", { job, scope, run }));
  return [name, run ? html("span", { class: "muted" }, runLabel(run)) : null];
}

/** Says whose session it is, and offers what it can be compared with. */
function sessionBar(id, view, chosen) {
  const draw = async (session, body) => {
    const own = view === "compare" ? link("Report", "report", { id }) : null;
    const name = html("span", { class: "whose" }, whose(session));
    const bar = html("div", { class: "heading" }, name, moment(session.created), own);
    body.replaceChildren(bar);
    const { groups, incident } = await basesFor(session).catch(() => ({ groups: [] }));
    // A report that had no capture knows its run only through its incident.
    if (incident) name.replaceChildren(...whose(incident));
    const option = ([value, label]) => html("option", { value }, label);
    const picker = html(
      "select",
      {
        class: "end",
        "aria-label": "Compare with",
        onchange: () => (location.hash = picker.value),
      },
      html("option", { value: "", disabled: "" }, "Compare with…"),
      groups.map(
        ([label, bases]) => bases.length > 0 && html("optgroup", { label }, bases.map(option)),
      ),
    );
    picker.value = view === "compare" ? withQuery("compare", { id: session.id, ...chosen }) : "";
    if (picker.length > 1) bar.append(picker);
  };
  return polled(POLL_MS.history, `page/stored/${encodeURIComponent(id)}`, draw);
}

async function comparable(filter) {
  const { items } = await askJson(withQuery("page/stored", filter));
  return items.filter((session) => session.can_be_compared);
}

/** Returns named groups of what a session can be compared with, each as a view and a label. */
async function basesFor({ id, job, scope, can_be_compared }) {
  const around = (path) =>
    [null, id].map((before) => askJson(withQuery(path, { job, scope, before })));
  const items = async (path) => (await Promise.all(around(path))).flatMap((page) => page.items);
  const [incidents, sessions] = await Promise.all([
    items("page/incidents"),
    can_be_compared ? items("page/stored") : [],
  ]);
  const incident = incidents.find((one) => one.session === id);
  const change = incident && changeOf(incident);
  const before =
    change &&
    (can_be_compared
      ? withQuery("compare", { id, before_step: change.step })
      : withQuery("change", change));
  const others = [...new Map(sessions.map((one) => [one.id, one])).values()].filter(
    (one) => one.can_be_compared,
  );
  const offer = (other) => [withQuery("compare", { id, base: other.id }), pickerLabel(other)];
  const groups = [
    [
      "This run",
      change ? [[before, `The steps before ${change.step.toLocaleString("en-US")}`]] : [],
    ],
    ["Earlier sessions", others.filter((one) => one.id < id).map(offer)],
    ["Later sessions, judged against this one", others.filter((one) => one.id > id).map(offer)],
  ];
  return { groups, incident };
}

function pickerLabel({ created, step_ms, run, verdict }) {
  const isLong = verdict?.length > PICKER_TEXT;
  return dotted(
    MOMENT.format(new Date(created)),
    step_ms && `${number(step_ms)} ms`,
    run && runLabel(run),
    isLong ? `${verdict.slice(0, PICKER_TEXT)}…` : verdict,
  ).join("");
}
