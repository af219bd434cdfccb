// A lane for each device's estimate and, below it, one for what was measured. A canvas, as spans are many.
{
  const KINDS = {
    compute: "computing", product: "products", lookup: "lookups", update: "updates", concat: "concat",
    send: "sending", receive: "receiving",
  };
  const AXIS = 18, HINT = "Gaps are waits. Drag to zoom in. Click a span to see its node.";
  const canvas = byId("timeline"), pen = canvas.getContext("2d");
  const lanes = plan.devices.flatMap(({ name, items }, device) => {
    const lane = (label, spans) => ({ label, spans: spans.filter((span) => span.device === device) });
    if (!items) return [];
    if (!measured.length) return [lane(name, estimated)];
    return [lane(`${name} estimated`, estimated), lane(`${name} measured`, measured)];
  });
  const left = measured.length ? 122 : 62, pitch = lanes.length > 16 ? 13 : 20;
  const whole = [0, Math.max(plan.stepSeconds, largest(measured.map((span) => span.end))) || 1e-6];
  let [from, to] = whole, chosen = null, pressed = null;

  const width = () => canvas.clientWidth - left - 4;
  const xOf = (time) => left + ((time - from) / (to - from)) * width();
  const timeAt = (x) => from + (Math.min(Math.max(x - left, 0), width()) / width()) * (to - from);

  function draw(dragged) {
    const height = AXIS + lanes.length * pitch, style = getComputedStyle(canvas);
    const colours = Object.fromEntries(
      [...Object.keys(KINDS), "source", "rule", "faint", "ink"].map((name) => [name, style.getPropertyValue(`--${name}`)]),
    );
    styled(canvas, { height });
    Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    const paint = (colour, ...box) => Object.assign(pen, { fillStyle: colours[colour] }).fillRect(...box);
    const write = (...text) => Object.assign(pen, { fillStyle: colours.faint }).fillText(...text);

    const rough = (to - from) / Math.max(1, width() / 150), power = 10 ** Math.floor(Math.log10(rough));
    const tick = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
    for (let k = Math.ceil(from / tick); k * tick <= to; k++) {
      paint("rule", xOf(k * tick), 0, 1, height);
      write(formatSeconds(k * tick, 7), xOf(k * tick) + 4, 11);
    }
    lanes.forEach(({ label, spans }, k) => {
      const y = AXIS + k * pitch;
      write(label, 0, y + pitch / 2 + 2, left - 6);
      for (const span of spans) {
        if (span.end < from || span.start > to) continue;
        const x = xOf(Math.max(span.start, from)), length = xOf(Math.min(span.end, to)) - x;
        if (span.id === chosen && chosen !== null) paint("ink", x, y + pitch - 4, Math.max(length, 3), 3);
        paint(span.kind, x, y, length > 3 ? length - 1 : length, pitch - 5);
      }
    });
    if (dragged !== undefined) {
      pen.globalAlpha = 0.15;
      paint("ink", pressed, 0, dragged - pressed, height);
    }
    byId("whole-step").hidden = from === whole[0] && to === whole[1];
  }

  function spanAt({ offsetX, offsetY }) {
    const time = timeAt(offsetX), lane = lanes[Math.floor((offsetY - AXIS) / pitch)];
    return offsetX >= left ? lane?.spans.find((span) => span.start <= time && time < span.end) : undefined;
  }

  canvas.onpointerdown = (event) => {
    pressed = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const span = spanAt(event);
    byId("pointed").textContent = span ? `${span.name}: ${formatSeconds(span.end - span.start)}` : HINT;
    if (pressed !== null) draw(event.offsetX);
  };
  canvas.onpointerup = (event) => {
    const [a, b] = [pressed ?? event.offsetX, event.offsetX].map(timeAt), id = spanAt(event)?.id ?? null;
    const zooms = Math.abs(xOf(a) - xOf(b)) > 4;
    pressed = null;
    if (zooms && Math.abs(a - b) > 1e-8) [from, to] = [Math.min(a, b), Math.max(a, b)];
    if (!zooms && id !== null) choose(id);
    draw();
  };
  canvas.onpointercancel = () => (pressed = null);
  byId("whole-step").onclick = () => {
    [from, to] = whole;
    draw();
  };
  followers.push((node) => {
    chosen = node.id;
    draw();
  });

  const used = new Set([...estimated, ...measured].map((span) => span.kind));
  for (const [className, label] of Object.entries(KINDS)) {
    if (used.has(className)) byId("legend").append(element("span", { className }, label));
  }
  byId("pointed").textContent = HINT;
  addEventListener("resize", () => draw());
  matchMedia("(prefers-color-scheme: dark)").onchange = () => draw();
  draw();
}
