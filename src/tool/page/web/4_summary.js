// The figures at the top, and the list of what needs a look.
function showFigures(flagged) {
  const disagreement = run.summary.fit?.disagreement;
  const worst = (key) => Math.max(0, ...run.photos.map((photo) => photo[key]));
  const meanLevel = (key) => Math.round(255 * run.photos.reduce((sum, photo) => sum + photo[key], 0) / run.photos.length);
  const figures = [
    ["Photos", count(run.photos.length),
     `from ${counted(run.cameras.length, "camera")}${run.summary.skipped.length ? `; ${count(run.summary.skipped.length)} more skipped` : ""}`],
    disagreement && ["Disagreement", `${disagreement.before.toFixed(3)} \u2192 ${disagreement.after.toFixed(3)}`,
                     "before and after; 0 means that the photos show each point alike"],
    ["Newly clipped", percent(worst("clipped")), "pixels that lost detail in white, in the worst photo"],
    ["Newly crushed", percent(worst("crushed")), "pixels that lost detail in black, in the worst photo"],
    ["Mean level", `${meanLevel("level_before")} \u2192 ${meanLevel("level_after")}`,
     "the set's brightness before and after, out of 255"],
    ["Need a look", count(flagged.length + run.summary.skipped.length), "photos, listed below"],
  ];
  byId("figures").append(...figures.filter(Boolean).map(([term, value, meaning]) =>
    element("div", {}, element("dt", {}, term), element("dd", { className: "value" }, value),
            element("dd", { className: "quiet" }, meaning))));
}

function showConcerns(flagged) {
  const lines = [
    ...run.summary.warnings.map((text) => () => [text]),
    ...run.summary.skipped.map(({ photo, message }) => () => [nameOf(photo), ` was skipped: ${message}`]),
    ...flagged.map((photo) => () => [linkTo(photo), `: ${photo.concerns.join("; ")}`]),
  ];
  if (lines.length === 0) lines.push(() => ["Nothing stood out."]);
  showInPages(byId("concerns"), byId("concern-pages"), lines, 12, (line) => element("li", {}, ...line()));
}

function showSummary() {
  const compared = {
    colmap: "The photos were compared at the points of a COLMAP model.",
    features: "The photos were compared at matching features.",
    tripod: "The photos were compared pixel by pixel.",
  }[run.summary.fit?.source] ?? "";
  const done = run.is_preview
    ? "Only a calibration was written. \u201CAfter\u201D previews what the correct command would write, and the harm is estimated from these thumbnails."
    : "\u201CAfter\u201D shows what onepass-isp wrote.";
  document.title = `${run.title}: onepass-isp report`;
  byId("title").append(nameOf(run.title));
  byId("subtitle").append(`${compared} ${done}`.trim());
  const flagged = run.photos.filter((photo) => photo.concerns.length > 0);
  showFigures(flagged);
  showConcerns(flagged);
}

showSummary();
