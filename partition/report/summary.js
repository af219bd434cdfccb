// The figures, the advice and the four tables.
{
  const table = (heads, rows) => {
    const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
    return element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
  };
  const fill = (id, content, otherwise) => byId(id).append(content || element("p", { className: "hint" }, otherwise));

  document.title = byId("title").textContent = `Plan for ${counted(plan.devices.length, "device")}`;
  const figures = [
    ["estimated step", formatSeconds(plan.stepSeconds)],
    measured.length && ["measured step", formatSeconds(largest(measured.map((span) => span.end)))],
    ["sent a step", formatBytes(plan.bytesSent)],
    ["fullest device", formatBytes(largest(plan.devices.map((device) => device.peak)))],
    ["replicas", plan.replicas],
    plan.pieces !== plan.replicas && ["pieces of the batch", plan.pieces],
    ["nodes", plan.nodeCount.toLocaleString("en")],
  ];
  for (const [name, value] of figures.filter(Boolean)) {
    byId("figures").append(element("div", {}, element("dd", {}, value), element("dt", {}, name)));
  }
  for (const line of plan.advice.length ? plan.advice : ["The planner has nothing to suggest."]) {
    byId("advice").append(element("li", {}, line));
  }

  const full = largest(plan.devices.map((device) => device.limit ?? device.peak)) || 1;
  const gauge = ({ resident, peak, limit }) => {
    const widened = (className, share, ...parts) => {
      const made = element("div", { className }, ...parts);
      made.style.width = `${100 * share}%`;
      return made;
    };
    const room = limit ?? full;
    const parts = [widened("resident", resident / room), widened("working", (peak - resident) / room)];
    return widened(limit ? "gauge limited" : "gauge", room / full, ...parts);
  };
  const memory = plan.devices.map((device) => [
    device.name,
    gauge(device),
    formatBytes(device.peak),
    device.limit ? `${formatBytes(device.limit)} (${Math.round((100 * device.peak) / device.limit)}%)` : "none",
  ]);
  fill("memory", table(["device", "", "peak", "limit"], memory));

  const trafficTable = () => {
    const { labels, bytes } = plan.traffic;
    const made = table(["", ...labels], bytes.map((row) => row.map((size) => (size ? formatBytes(size) : ""))));
    const most = largest(bytes.flat());
    bytes.forEach((sizes, k) => {
      const row = made.rows[k + 1];
      sizes.forEach((size, j) => row.cells[j].style.setProperty("--share", `${(55 * size) / most}%`));
      row.prepend(element("th", {}, labels[k]));
    });
    return made;
  };
  fill("traffic", plan.bytesSent && trafficTable(), "No data passes between devices.");

  const lines = plan.lines.map(([source, share, id]) => [
    `${(100 * share).toFixed(0)}%`,
    id === null ? brief(source) : link(id, brief(source)),
    element("code", {}, code.get(source) ?? ""),
  ]);
  fill("lines", lines.length && table(["time", "line", ""], lines), "The graph records no source lines.");

  const variables = plan.variables.map(([name, layout, size]) => [name, layout, formatBytes(size)]);
  fill("variables", variables.length && table(["path", "layout", "on all devices"], variables), "There are none.");
}
