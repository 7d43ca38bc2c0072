// Draws the page's figures in the current theme, and refreshes a live page by polling.

const REFRESH_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 15000;
const main = document.querySelector("main");
const staleBanner = document.getElementById("stale-banner");

// Parses a Plotly spec, replacing the CSS variable name in each `*color` key with its value.
function parseWithTheme(json) {
  const style = getComputedStyle(document.body);
  return JSON.parse(json, (key, value) =>
    key.endsWith("color") ? style.getPropertyValue(value).trim() : value,
  );
}

const AXIS_DEFAULTS = {
  automargin: true,
  fixedrange: true,
  zeroline: false,
  ticklabelstandoff: 6,
  gridcolor: "--grid",
  title: { standoff: 8, font: { size: 12 } },
};
const PLOTLY_TEMPLATE_JSON = JSON.stringify({
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "--muted" },
    paper_bgcolor: "--card",
    plot_bgcolor: "--card",
    margin: { l: 8, r: 12, t: 44, b: 8 },
    legend: { orientation: "h", x: 0, xref: "container", y: 1, yref: "container", yanchor: "top" },
    hoverlabel: { bgcolor: "--card", bordercolor: "--border", font: { color: "--text" } },
    dragmode: false,
    xaxis: AXIS_DEFAULTS,
    yaxis: AXIS_DEFAULTS,
  },
});

function drawFigures() {
  for (const plot of main.querySelectorAll(".plot")) {
    const { data, layout } = parseWithTheme(plot.dataset.figure);
    layout.template = parseWithTheme(PLOTLY_TEMPLATE_JSON);
    Plotly.react(plot, data, layout, { displayModeBar: false, responsive: true });
  }
}

const SECONDS_PER_UNIT = { day: 86400, hour: 3600, minute: 60, second: 1 };

// Shows times within a week as "3 minutes ago", with the absolute time as a tooltip.
function showRelativeTimes() {
  const formatter = new Intl.RelativeTimeFormat("en");
  for (const time of main.querySelectorAll("time")) {
    const ageSeconds = (Date.now() - Date.parse(time.dateTime)) / 1000;
    if (Math.abs(ageSeconds) > 7 * SECONDS_PER_UNIT.day) continue;
    const unit = Object.keys(SECONDS_PER_UNIT).find(
      (name) => Math.abs(ageSeconds) >= SECONDS_PER_UNIT[name],
    );
    time.title = time.textContent;
    time.textContent = unit
      ? formatter.format(-Math.trunc(ageSeconds / SECONDS_PER_UNIT[unit]), unit)
      : "just now";
  }
}

// Replaces the content of <main>, reusing the plot elements so that they update without flicker.
function replaceContent(page) {
  const newMain = page.querySelector("main");
  const focusedHref = document.activeElement.getAttribute("href");
  for (const plot of main.querySelectorAll(".plot")) {
    const newPlot = page.getElementById(plot.id);
    if (newPlot) {
      plot.dataset.figure = newPlot.dataset.figure;
      newPlot.replaceWith(plot);
    } else {
      Plotly.purge(plot);
    }
  }
  main.replaceChildren(...newMain.childNodes);
  document.title = page.title;
  [...main.querySelectorAll("a")]
    .find((link) => link.getAttribute("href") === focusedHref)
    ?.focus({ preventScroll: true });
  showRelativeTimes();
  drawFigures();
}

let lastRefreshTime = new Date();

function showStaleBanner(reason) {
  const time = lastRefreshTime.toLocaleTimeString();
  staleBanner.textContent = `${reason} This page shows the state at ${time}.`;
  staleBanner.hidden = false;
}

async function refreshPage() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (response.redirected || response.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.querySelector("main")) {
    return showStaleBanner(`The service answered ${response.status}.`);
  }
  if (document.activeElement.matches("input") || String(getSelection())) {
    return showStaleBanner("Updates pause while you type or select text.");
  }
  // A page that was loaded without figures has not loaded Plotly.
  if (page.querySelector(".plot") && !window.Plotly) return location.reload();
  replaceContent(page);
  lastRefreshTime = new Date();
  staleBanner.hidden = true;
}

async function pollPage() {
  if (!document.hidden) {
    await refreshPage().catch(() => showStaleBanner("The service cannot be reached."));
  }
  setTimeout(pollPage, REFRESH_INTERVAL_MS);
}

drawFigures();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFigures);
if ("live" in main.dataset) {
  showRelativeTimes();
  setTimeout(pollPage, REFRESH_INTERVAL_MS);
}
