"use strict";
window.manyarms = (() => {
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]],
  };
  const touch = matchMedia("(pointer: coarse)").matches;
  const charts = (root) => [...root.querySelectorAll(".chart")];

  async function unpackLibrary() {
    const packed = document.getElementById("packed-library");
    if (!packed) return;
    const bytes = Uint8Array.from(atob(packed.textContent), (character) => character.charCodeAt(0));
    const source = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    const script = document.createElement("script");
    script.textContent = await new Response(source).text();
    packed.replaceWith(script);
  }

  async function draw() {
    for (const chart of charts(document)) {
      const { data, layout } = JSON.parse(chart.dataset.spec);
      chart.style.height = `${layout.height}px`;
      if (touch) layout.dragmode = false; // a finger scrolls the page; the buttons zoom
      for (const trace of layout.xaxis.type === "date" ? data : []) {
        // Plotly would show a bare timestamp in the reader's time zone.
        trace.x = trace.x.map((milliseconds) => new Date(milliseconds).toISOString());
      }
      await Plotly.react(chart, data, layout, touch ? { ...config, displayModeBar: true } : config);
    }
  }

  // Shows new content. A chart that is still there keeps its zoom and its hidden series.
  async function redraw(html) {
    await ready;
    const page = document.getElementById("page");
    const next = new DOMParser().parseFromString(html, "text/html").getElementById("page");
    const drawn = new Map(charts(page).map((chart) => [chart.getAttribute("aria-label"), chart]));
    for (const chart of charts(next)) {
      const title = chart.getAttribute("aria-label");
      if (!drawn.has(title)) continue;
      drawn.get(title).dataset.spec = chart.dataset.spec;
      chart.replaceWith(drawn.get(title));
      drawn.delete(title);
    }
    drawn.forEach((chart) => Plotly.purge(chart));
    next.querySelector("details")?.toggleAttribute("open", Boolean(page.querySelector("details[open]")));
    const scrolled = [...page.querySelectorAll(".scrolls")].map((table) => table.scrollLeft);
    page.replaceWith(next);
    next.querySelectorAll(".scrolls").forEach((table, index) => (table.scrollLeft = scrolled[index] ?? 0));
    await draw();
  }

  document.addEventListener("click", async ({ target }) => {
    if (!target.matches("button.copy")) return;
    const block = target.previousElementSibling;
    getSelection().selectAllChildren(block); // so that it can be copied by hand where the clipboard is closed
    await navigator.clipboard.writeText(block.textContent);
    target.textContent = "Copied";
  });

  const ready = unpackLibrary().then(draw);
  return { ready, redraw };
})();
