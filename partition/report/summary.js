// The figures, the advice and the four tables.
{
  const table = (heads, rows) => {
    const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
    return element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
  };
  const fill = (id, content, otherwise) => byId(id).append(content || element("p", { className: "hint" }, otherwise));

  document.title = byId("title").textContent = `Plan for ${counted(plan.devices.length, "device")}`;
  const measuredSeconds = largest(measured.map((span) => span.end));
  const figures = [
    ["estimated step", formatSeconds(plan.stepSeconds)],
    measured.length && ["measured step", formatSeconds(measuredSeconds)],
    ["sent a step", formatBytes(plan.bytesSent)],
    ["fullest device", formatBytes(largest(plan.devices.map((device) => device.peak)))],
    ["replicas", plan.replicas],
    plan.pieces !== plan.replicas && ["pieces of the batch", plan.pieces],
    ["nodes", plan.nodeCount.toLocaleString("en")],
  ];
  for (const [name, value] of figures.filter(Boolean)) {
    byId("figures").append(element("div", {}, element("dd", {}, value), element("dt", {}, name)));
  }

  const percent = (share) => `${(100 * share).toFixed(0)}%`;
  const [costliest, itsShare] = plan.lines.find(([source]) => source) ?? [];
  const advice = [
    plan.caveat,
    ...plan.advice,
    !plan.caveat &&
      measuredSeconds > 2 * plan.stepSeconds &&
      `the measured step took ${(measuredSeconds / plan.stepSeconds).toFixed(1)} times the estimate; ` +
        "time a step after the first, on idle cores, and measure this machine's rates with sparcel calibrate",
    costliest && `${brief(costliest)} is the costliest line, with ${percent(itsShare)} of the computing`,
  ].filter(Boolean);
  for (const line of advice.length ? advice : ["nothing stands out"]) byId("advice").append(element("li", {}, line));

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
    device.limit ? `${formatBytes(device.limit)} (${percent(device.peak / device.limit)})` : "none",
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
    percent(share),
    id === null || !source ? brief(source) : link(id, brief(source)),
    source ? element("code", {}, code.get(source) ?? "") : "updates, and other work with no line of yours",
  ]);
  fill("lines", costliest && table(["time", "line", ""], lines), "The graph records no source lines.");

  const variables = plan.variables.map(([name, layout, size]) => [name, layout, formatBytes(size)]);
  fill("variables", variables.length && table(["path", "layout", "on all devices"], variables), "There are none.");
}
