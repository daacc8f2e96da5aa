// Draws what the kernel, or an exported report, has prepared. All text arrives as escaped HTML.

const inflate = (bytes) => new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };
const HOLD_MS = 1500; // the small charts hold still this long under a moving pointer
const SILENCE_MS = 5000;
const PAGE = `
  <div class="dplab-status" role="status"><span data-part="state"></span> <span data-part="drawn"></span>
    <div data-part="message"></div></div>
  <div class="dplab-readout" data-part="readout"></div>
  <div class="dplab-body">
    <div data-part="tiles"></div><div data-part="legend"></div><div data-part="placeholder"></div>
    <div class="dplab-gantt"></div><div data-part="details"></div><div class="dplab-trends"></div>
    <div data-part="finding"></div><div data-part="notes"></div><div data-part="printed"></div>
  </div>`;

// `host` has: plotly(), notch() of the slider, problem() with the kernel, and send(message).
// Returns set(name, deflated JSON), and refresh() for when one of the host's answers has changed.
export function mount(el, host, signal) {
  el.classList.add("dplab-view");
  el.innerHTML = PAGE;
  const [body, gantt, trends] = ["body", "gantt", "trends"].map((name) => el.querySelector(`.dplab-${name}`));
  const parts = Object.fromEntries([...el.querySelectorAll("[data-part]")].map((node) => [node.dataset.part, node]));
  const state = {}, newest = {}, written = {}, plotted = new Map();
  let Plotly, failure, shown, lit, zoom, pressed, timer, heldUntil = 0;

  function write(texts) {
    for (const [name, html = ""] of Object.entries(texts))
      if (written[name] !== html) parts[name].innerHTML = written[name] = html;
  }

  // Draws again only if something in `inputs` has changed.
  function plot(div, inputs, figure) {
    const before = plotted.get(div);
    if (before?.every((input, i) => input === inputs[i])) return;
    plotted.set(div, inputs);
    const { data, layout } = figure();
    // A copy, since Plotly writes into the layout that it is given.
    Plotly.react(div, data, { ...structuredClone(layout), width: body.clientWidth }, CONFIG).catch(fail);
    if (before) return;
    listen(div);
    // Run All scrolls to the last cell while its output is still empty.
    if (div === gantt && el.closest(".jp-Cell.jp-mod-active")) body.scrollIntoView({ block: "nearest" });
  }

  function listen(div) {
    const link = ({ points: [point] }) => shown.links[point.curveNumber][point.pointNumber];
    if (div === trends) return div.on("plotly_click", ({ points: [point] }) => host.send({ open: point.customdata }));
    div.on("plotly_click", (event) => link(event).length > 1 && host.send({ list: link(event) }));
    div.on("plotly_hover", (event) => light(link(event).length > 1 ? link(event) : null));
    div.on("plotly_unhover", () => light(null));
    // Plotly's own memory of a zoom, and its reset, do not follow an axis that changes from frame to frame.
    div.on("plotly_relayout", () => (zoom = [...div.layout.xaxis.range]));
    div.on("plotly_doubleclick", () => setTimeout(() => ((zoom = null), refresh())));
  }

  function light(link) {
    if (String(link) === String(lit)) return;
    lit = link;
    later(0);
  }

  function ganttFigure(axis) {
    const [panel, ...buckets] = lit ?? [];
    const shares = ([own, ...filled]) => own === panel && filled.some((bucket) => buckets.includes(bucket));
    const data = shown.figure.data.map((trace, i) => ({
      ...trace,
      selectedpoints: lit ? shown.links[i].flatMap((link, point) => (shares(link) ? [point] : [])) : null,
    }));
    return { data, layout: { ...shown.figure.layout, xaxis: { ...shown.figure.layout.xaxis, range: zoom ?? [0, axis] } } };
  }

  function paint() {
    const { frame, predictions, texts = {} } = state, notch = host.notch(), problem = failure ?? host.problem();
    // The kernel's frame is for one position of the slider. At any other, a prediction needs no round trip.
    const held = frame && predictions?.key === frame.key && predictions.frames[notch];
    const wanted = (frame?.notch === notch && frame.content) || held || frame?.content;
    // A redraw between press and release would swallow the click.
    const free = Plotly && !failure && body.clientWidth && pressed !== gantt;
    if (wanted && wanted !== shown && free) [shown, lit] = [wanted, wanted.cut === shown?.cut ? lit : null];
    const current = shown && shown === frame.content;
    el.closest(".dplab")?.classList.toggle("dplab-offline", Boolean(host.problem()));
    write({
      state: problem ? "" : texts.state,
      message: problem ? `<div class="dplab-error">${problem}</div>` : texts.message,
      drawn: shown?.drawn,
      readout: (wanted === held && held?.readout) || frame?.readout,
      tiles: shown?.tiles,
      legend: shown?.legend,
      placeholder: shown ? "" : wanted && !problem ? "Loading Plotly…" : "The chart appears here with the first step.",
      details: shown && texts.cut === shown.cut ? texts.details : "",
      finding: current ? texts.finding : "",
      notes: shown?.notes,
      printed: texts.printed,
    });
    if (!shown || !free) return;
    const axis = Math.max(frame.axis, shown.length);
    plot(gantt, [shown, axis, lit, zoom, body.clientWidth], () => ganttFigure(axis));
    if (pressed === trends || performance.now() < heldUntil) return later(200);
    trends.hidden = !state.trends;
    if (state.trends) plot(trends, [state.trends, body.clientWidth], () => state.trends);
  }

  function fail(error) {
    console.error(error);
    const reason = Object.assign(document.createElement("b"), { textContent: String(error) }).outerHTML;
    failure = `The chart cannot be drawn: ${reason}. Reload the page. If that does not help, run
      <code>pip install --force-reinstall plotly</code> in the kernel's environment, and restart the kernel.`;
    later(0);
  }

  function refresh() {
    try {
      if (!signal?.aborted) paint();
    } catch (error) {
      if (!failure) fail(error);
    }
  }

  // Frames that arrive meanwhile replace each other, so a slow page only draws fewer.
  function later(ms) {
    clearTimeout(timer);
    timer = setTimeout(refresh, ms);
  }

  async function set(name, bytes) {
    newest[name] = bytes;
    const value = await inflate(bytes).json();
    if (newest[name] !== bytes) return;
    state[name] = value;
    later(0);
  }

  for (const div of [gantt, trends]) div.addEventListener("pointerdown", () => (pressed = div), true);
  const release = () => {
    if (!pressed) return;
    [pressed, heldUntil] = [null, 0];
    later(30); // once Plotly has taken the click
  };
  for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, release, { capture: true, signal });
  trends.addEventListener("pointermove", () => (heldUntil = performance.now() + HOLD_MS));
  parts.message.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    getSelection().selectAllChildren(target.previousElementSibling);
    document.execCommand("copy"); // navigator.clipboard is missing on a remote box's http:// page
  });
  const resizing = new ResizeObserver(() => later(0));
  resizing.observe(body);
  signal?.addEventListener("abort", () => (resizing.disconnect(), plotted.forEach((_, div) => Plotly.purge(div))));
  host.plotly().then((loaded) => ((Plotly = loaded), refresh()), fail);
  return { set: (name, bytes) => set(name, bytes).catch(fail), refresh };
}

async function importPlotly(library) {
  const code = await inflate(library.get("code")).arrayBuffer();
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  await import(url);
  URL.revokeObjectURL(url);
  return window.Plotly;
}

// anywidget drops a model's messages for good if its module takes 2 s to start, as it may on a busy machine.
// So this model's state never changes, and everything else comes through plain ipywidgets models.
async function render({ model, el, signal }) {
  const manager = model.widget_manager, kernel = manager.kernel; // only JupyterLab's manager has a kernel
  const [channel, slider, library] = await Promise.all(model.get("model_ids").map((id) => manager.get_model(id)));
  // ipywidgets does not notice a restart that another page has asked for. The kernel's own word of it may be lost,
  // so after a silence this asks once whether the same process answers.
  let session, asking;
  const identify = ({ header }) => header.session === (session ??= header.session) || (channel.comm_live = false);
  const onMessage = (_, { header, content }) => {
    if (header.msg_type === "shutdown_reply" || content.execution_state === "starting") channel.comm_live = false;
    if (header.msg_type === "status") return identify({ header });
    clearTimeout(asking);
    asking = setTimeout(() => kernel.requestKernelInfo().then(identify).catch(console.debug), SILENCE_MS);
  };
  kernel?.iopubMessage.connect(onMessage);
  const view = mount(el, {
    plotly: () => ((window.dplabPlotly ??= {})[library.get("version")] ??= importPlotly(library)),
    notch: () => Math.floor(Math.log10(slider.get("value")) / slider.get("step") + 0.5),
    send: (message) => channel.send(message, {}),
    problem() {
      if (!channel.comm_live || kernel?.isDisposed || kernel?.status === "dead")
        return "The kernel has gone, and this is the last that it drew. Rerun this cell.";
      return kernel && kernel.connectionStatus !== "connected" ? "No connection to the kernel: this may be out of date." : null;
    },
  }, signal);
  for (const name of ["texts", "frame", "predictions", "trends"]) {
    const take = () => view.set(name, channel.get(name));
    channel.on(`change:${name}`, take, view);
    take();
  }
  slider.on("change:value", view.refresh, view);
  const watch = setInterval(view.refresh, 1000);
  signal.addEventListener("abort", () => {
    clearInterval(watch);
    clearTimeout(asking);
    kernel?.iopubMessage.disconnect(onMessage);
    for (const own of [channel, slider]) own.off(null, null, view);
  });
  if (channel.comm_live) channel.send({ shown: true }, {});
}

export default { render };
