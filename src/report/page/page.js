// Lays the report out, then unpacks plotly.js and draws the charts.

const report = JSON.parse(document.getElementById("report").textContent);
const main = document.querySelector("main");

function verdictCard([first, ...others]) {
  const [, answer, rest] = first.match(/^([A-Z]{2}[A-Z ]{2}[^:]*:)?(.*)$/s);
  const lead = element("p", {}, element("strong", {}, answer ?? ""), rest);
  return element("div", { id: "verdict", className: report.tone }, lead, ...paragraphs(others));
}

function figureCard([label, value, detail]) {
  return element("div", { className: "figure" }, element("span", {}, label), element("b", {}, value), element("span", {}, detail));
}

const paragraphs = (texts) => texts.filter(Boolean).map((text) => element("p", {}, text));

function itemList({ items, firstNumber }) {
  const entries = items.map(([text, details, code]) => {
    const block = code ? [element("pre", {}, code)] : [];
    return text ? element("li", {}, text, ...paragraphs(details), ...block) : block[0];
  });
  return element(firstNumber ? "ol" : items[0][0] ? "ul" : "div", { start: firstNumber }, ...entries);
}

// Returns what draws the section's chart.
function addSection(section) {
  const heading = element("div", { className: "heading" }, element("h2", {}, section.title));
  const card = element("section", { id: section.id, className: section.half ? "half" : "" }, heading);
  const box = element("div", { className: "chart" });
  for (const column of section.columns) column.unit = UNITS[column.unit];
  card.append(...paragraphs([...section.lead, section.hint]));
  if (section.chart) card.append(box);
  if (section.withTable && section.rows.length) addTable(section, card, heading);
  card.append(...paragraphs(section.remarks));
  if (section.items.length) card.append(itemList(section));
  main.append(card);
  return () => section.chart && charts[section.chart.kind](section, box, heading);
}

async function loadPlotly() {
  const letters = atob(document.getElementById("plotly").textContent);
  const packed = new Uint8Array(letters.length).map((_, index) => letters.charCodeAt(index));
  const script = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  document.head.append(element("script", { text: await new Response(script).text() }));
}

main.append(element("header", {}, element("h1", {}, report.title), ...paragraphs([report.subtitle, ...report.details])));
if (report.verdict.length) main.append(verdictCard(report.verdict));
if (report.figures.length) main.append(element("div", { id: "figures" }, ...report.figures.map(figureCard)));
const drawings = report.sections.map(addSection);
main.append(element("footer", {}, report.footer));

try {
  await loadPlotly();
  for (const draw of drawings) await draw();
  document.body.dataset.state = "drawn";
} catch (error) {
  document.querySelector(".chart:empty")?.append(`This browser could not draw the charts: ${error}`);
  document.body.dataset.state = "failed";
  throw error;
}
