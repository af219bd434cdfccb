// The pane beside the graph: the chosen node, or what a search found.
{
  const LISTED = 60;
  const pane = byId("details");
  const heading = (text) => element("h4", {}, text);
  const fact = (name, text) => (text ? [heading(name), element("p", {}, text)] : []);
  const links = (name, ids) => {
    const rest = ids.length > LISTED ? [element("p", { className: "hint" }, `and ${ids.length - LISTED} more`)] : [];
    return ids.length ? [heading(name), ...ids.slice(0, LISTED).map((id) => link(id)), ...rest] : [];
  };
  const invite = () => pane.replaceChildren(element("p", { className: "hint" }, "Click a node to see why it is there."));

  followers.push((node) => {
    const times = `${formatSeconds(node.end - node.start)}, from ${formatSeconds(node.start)}`;
    const spent = measured.filter((span) => span.id === node.id).map((span) => span.end - span.start);
    pane.replaceChildren(
      element("h3", {}, ...node.name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")])),
      element("p", {}, `${node.op} on ${plan.devices[node.device].name}`),
      ...fact("Why here", node.reason),
      ...(node.source ? [heading("Your line"), element("p", { title: node.source }, brief(node.source))] : []),
      ...(code.has(node.source) ? [element("code", {}, code.get(node.source))] : []),
      ...fact("Estimated time", times),
      ...fact("Measured time", spent.length && formatSeconds(spent.reduce((a, b) => a + b))),
      ...fact("Carries", node.bytes !== null && formatBytes(node.bytes)),
      ...fact("Gives", node.type),
      ...links("Reads", node.inputs),
      ...links("Read by", node.readers),
    );
  });

  byId("search").oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    if (!wanted) return invite();
    const matches = (node) => [node.name, node.op, node.source].some((text) => text.toLowerCase().includes(wanted));
    const found = nodes.filter(matches).map((node) => node.id);
    pane.replaceChildren(...(found.length ? links(counted(found.length, "node"), found) : [heading("No such node")]));
  };
  invite();
}
