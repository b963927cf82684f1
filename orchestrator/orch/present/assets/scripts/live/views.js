// The live page's views. Each has a URL, whose fragment holds its name and its parameters.

function homeView({ match }) {
  return [
    section("Jobs", jobList({ match }), filterForm("", { match })),
    runningCards((session) => holds(session.job, match)),
    section("Incidents", incidentList({ match })),
    section("Sessions", sessionList({ match })),
  ];
}

/** Returns a view of one list, with its filter and its pages. */
function listView(title, list) {
  const view = title.toLowerCase();
  return (filter) => {
    const { job = null, scope } = filter;
    const whose = job && scope ? link(job, "job", { job, scope }) : job;
    const newest = filter.before ? link("Newest", view, { ...filter, before: null }) : null;
    return [section(title, list(filter), whose, newest, filterForm(view, filter))];
  };
}

function filterForm(view, { match }) {
  const text = html("input", {
    type: "search",
    "aria-label": "Job",
    placeholder: "Part of a job's name",
    maxlength: 256,
    value: match ?? "",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = withQuery(view, { match: text.value.trim() });
  };
  return html("form", { class: "end filter", onsubmit }, text, html("button", {}, "Filter"));
}

const VIEWS = new Map(
  Object.entries({
    job: jobView,
    runs: listView("Runs", jobList),
    incidents: listView("Incidents", incidentList),
    sessions: listView("Sessions", sessionList),
    report: reportView,
    compare: compareView,
    change: changeView,
  }),
);

function showView() {
  const [name, query] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const view = VIEWS.get(name) ?? homeView;
  showProblem("");
  byId("sign-in").hidden = isSignedIn();
  byId("menu").hidden = !isSignedIn();
  byId("view").replaceChildren(...(isSignedIn() ? view(parameters) : []));
  document.title = [parameters.job ?? parameters.id, "orch"].filter(Boolean).join(" - ");
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn();
});
byId("sign-out").addEventListener("click", signOut);
byId("dismiss").addEventListener("click", () => showProblem(""));
addEventListener("hashchange", showView);
showView();
followPulse();
