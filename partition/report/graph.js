// A column for each device, and a box for each node or folded run of nodes. Only what is unfolded is drawn.
{
  const COLUMNS = 8, GAP = 46, ROW = 31, BOX = 24, INDENT = 9, NARROWEST = 176, WIDEST = 380, MOST_EDGES = 1500;
  const panel = byId("graph");
  const drawable = plan.devices.flatMap((device, k) => (device.items ? [k] : []));
  const shown = drawable.slice(0, COLUMNS);
  const unfolded = new Set();
  let chosen = null;

  // An item is a node's number, or a fold: a run of numbers, with a label and items of its own.
  const isFold = (item) => typeof item === "object";
  const extent = (item) => (isFold(item) ? [item.first, item.last] : [item, item]);

  function* visible(items, depth, scope) {
    for (const item of items) {
      const open = unfolded.has(item), [first, last] = extent(item);
      yield { item, depth, scope, open, first, last, time: nodes[open ? first : last].end, senders: [] };
      if (open) yield* visible(item.items, depth + 1, item.scope);
    }
  }

  function edgesBetween(boxes) {
    const boxOf = new Map(), edges = new Map();
    for (const box of boxes) for (let id = box.first; id <= box.last && !box.open; id++) boxOf.set(id, box);
    for (const [id, to] of boxOf) {
      for (const from of nodes[id].inputs.map((input) => boxOf.get(input))) {
        if (from && from !== to) edges.set(`${from.first} ${to.first}`, { from, to });
      }
    }
    return [...edges.values()];
  }

  // A box goes below the one before it and below those that send to it, so that transfers point down.
  function assignRows(boxes, edges) {
    const next = shown.map(() => 0);
    for (const { from, to } of edges) to.senders.push(from);
    for (const box of boxes.toSorted((a, b) => a.time - b.time)) {
      box.row = Math.max(next[box.column], largest(box.senders.map((sender) => (sender.row ?? -1) + 1)));
      next[box.column] = box.row + 1;
    }
    return largest(next);
  }

  function boxElement({ item, scope, open, first, last, left, right, top }) {
    const node = nodes[first], fold = isFold(item);
    const within = (name) => (name.startsWith(scope) ? name.slice(scope.length) : name);
    const own = node.peer ? `${node.op === "Send" ? "to" : "from"} ${node.peer}` : within(node.name);
    const label = fold ? (item.bytes === null && within(item.scope).slice(0, -1)) || item.label : own;
    const bytes = fold ? item.bytes : node.bytes;
    const aside = bytes !== null ? formatBytes(bytes) : fold ? counted(last - first + 1, "node") : node.op;
    const made = element(
      "button",
      { className: `box ${fold ? item.kind : node.kind}`, title: fold ? item.label : node.name },
      element("span", {}, element("bdi", {}, label)),
      element("small", {}, label.toLowerCase().includes(aside.toLowerCase()) ? "" : aside),
    );
    made.dataset.key = `${first}-${last}`;
    made.classList.toggle("chosen", item === chosen);
    if (fold) made.setAttribute("aria-expanded", open);
    made.onclick = () => {
      if (!fold) return choose(item);
      if (!unfolded.delete(item)) unfolded.add(item);
      draw();
    };
    return styled(made, { left, top, width: right - left });
  }

  function edgeElement({ from, to }) {
    const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
    const [y1, y2] = [from.top + BOX / 2, to.top + BOX / 2], side = Math.sign(to.column - from.column);
    const [x1, x2] = [side > 0 ? from.right : from.left, side < 0 ? to.right : to.left];
    const bulge = Math.min(GAP - 8, 6 + 4 * Math.sqrt(Math.abs(to.row - from.row)));
    const [c1, c2] = side ? [x1 + side * GAP * 0.7, x2 - side * GAP * 0.7] : [x1 - bulge, x2 - bulge];
    const arrow = side ? `m${-side * 6} -3l${side * 6} 3l${-side * 6} 3` : "";
    path.setAttribute("d", `M${x1} ${y1}C${c1} ${y1} ${c2} ${y2} ${x2} ${y2}${arrow}`);
    path.classList.toggle("transfer", side !== 0);
    path.classList.toggle("chosen", from.item === chosen || to.item === chosen);
    return path;
  }

  function headElement(device, column) {
    const { name, host } = plan.devices[device];
    const onchange = ({ target }) => {
      shown[column] = Number(target.value);
      draw();
    };
    const others = drawable.filter((k) => k === device || !shown.includes(k));
    const options = others.map((k) => new Option(plan.devices[k].name, k, false, k === device));
    const title = others.length > 1 ? element("select", { onchange }, ...options) : element("b", {}, name);
    return element("div", { className: "head" }, title, element("span", { className: "hint" }, ` ${host}`));
  }

  function draw() {
    const pitch = Math.max(NARROWEST, Math.min(WIDEST, (panel.clientWidth - 26) / shown.length - GAP)) + GAP;
    const boxes = shown.flatMap((device, column) =>
      [...visible(plan.devices[device].items, 0, "")].map((box) => Object.assign(box, { column })),
    );
    const edges = edgesBetween(boxes);
    const size = { width: pitch * shown.length + 10, height: assignRows(boxes, edges) * ROW + 8 };
    for (const box of boxes) {
      box.left = box.column * pitch + GAP - 10 + Math.min(box.depth, 8) * INDENT;
      Object.assign(box, { right: (box.column + 1) * pitch - 10, top: box.row * ROW + 3 });
    }
    const lines = styled(document.createElementNS("http://www.w3.org/2000/svg", "svg"), size);
    const matters = ({ from, to }) => from.item === chosen || to.item === chosen;
    lines.append(...edges.filter((edge, k) => k < MOST_EDGES || matters(edge)).map(edgeElement));
    const heads = shown.map((device, k) => styled(headElement(device, k), { left: k * pitch + GAP - 10, width: pitch - GAP }));
    const focused = panel.contains(document.activeElement) && document.activeElement.dataset.key;
    panel.replaceChildren(
      styled(element("div", { className: "heads" }, ...heads), { width: size.width }),
      styled(element("div", { className: "sheet" }, lines, ...boxes.map(boxElement)), size),
    );
    if (focused) panel.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
  }

  function foldAll() {
    unfolded.clear();
    for (const device of drawable) {
      const { items } = plan.devices[device];
      if (items.length === 1 && isFold(items[0])) unfolded.add(items[0]); // one closed box would show nothing
    }
    draw();
  }

  followers.push((node) => {
    chosen = node.id;
    if (!shown.includes(node.device)) shown[shown.length - 1] = node.device;
    const around = (items) => items.find((item) => isFold(item) && item.first <= chosen && chosen <= item.last);
    for (let fold = around(plan.devices[node.device].items); fold; fold = around(fold.items)) unfolded.add(fold);
    draw();
    const { offsetLeft: x, offsetTop: y, offsetWidth: width } = panel.querySelector(".box.chosen");
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = panel;
    if (y < scrollTop || y > scrollTop + clientHeight - 2 * ROW) panel.scrollTop = y - clientHeight / 2;
    if (x < scrollLeft || x + width > scrollLeft + clientWidth) panel.scrollLeft = x - GAP;
  });

  if (drawable.length < plan.devices.length) {
    byId("graph-hint").append(` To keep the page small, it holds the nodes of ${counted(drawable.length, "device")}.`);
  }
  byId("fold-all").onclick = foldAll;
  addEventListener("resize", draw);
  foldAll();
}
