// The grid of photos, and the dialog that shows one.
const neighbours = run.photos.map(() => []);
for (const [first, second, points] of run.overlaps ?? []) {
  neighbours[first].push({ photo: run.photos[second], points });
  neighbours[second].push({ photo: run.photos[first], points });
}

let listed = run.photos; // as the grid has them, which the dialog's arrows follow
let opened = null;

const thumbnail = (photo, side) => element("img", { src: `data:image/jpeg;base64,${photo[side]}`, alt: side });
const linkTo = (photo) => element("button", { className: "link", onclick: () => openPhoto(photo) }, nameOf(photo.name));

function factsOf(photo) {
  const mostListed = 20;
  const overlapping = neighbours[photo.index].sort((a, b) => b.points - a.points).slice(0, mostListed);
  const { before, after } = photo.disagreement ?? {};
  const facts = [
    ["Camera", nameOf(run.cameras[photo.camera].name)],
    ["Exposure changed by", `${signed(photo.change)} stops`],
    ["Colour as taken", `red ${signed(photo.red)} and blue ${signed(photo.blue)} stops, beside green`],
    ["Newly clipped to white", percent(photo.clipped)],
    ["Newly crushed to black", percent(photo.crushed)],
    photo.disagreement && ["Disagreement", `${before.toFixed(3)} before, ${after.toFixed(3)} after`],
    run.overlaps && ["Overlaps most", ...(overlapping.length ? overlapping.map((each) => linkTo(each.photo)) : ["No photo"])],
  ];
  return facts.filter(Boolean).flatMap(([term, ...values]) => [element("dt", {}, term), element("dd", {}, ...values)]);
}

function openPhoto(photo) {
  opened = photo;
  const side = (which, caption) => element("figure", {}, thumbnail(photo, which), element("figcaption", {}, caption));
  byId("detail-name").replaceChildren(nameOf(photo.name));
  byId("detail-body").replaceChildren(
    element("div", { className: "pair" }, side("before", "Before"), side("after", "After")),
    element("ul", {}, ...photo.concerns.map((text) => element("li", { className: "concern" }, text)),
            ...photo.notices.map((text) => element("li", {}, text))),
    element("dl", { className: "facts" }, ...factsOf(photo)));
  if (!byId("detail").open) byId("detail").showModal();
}

function openNeighbour(step) {
  const sequence = listed.includes(opened) ? listed : run.photos;
  openPhoto(sequence.at((sequence.indexOf(opened) + step) % sequence.length));
}

function cardOf(photo) {
  const view = byId("view").value;
  const isFlagged = photo.concerns.length > 0;
  const sides = view === "both" ? ["before", "after"] : [view];
  return element("button", { className: isFlagged ? "card flagged" : "card", onclick: () => openPhoto(photo) },
    element("span", { className: "pair" }, ...sides.map((side) => thumbnail(photo, side))),
    nameOf(photo.name),
    element("span", { className: isFlagged ? "concern" : "quiet" },
            `${signed(photo.change)} stops${isFlagged ? ", needs a look" : ""}`));
}

function showGrid() {
  const rank = {
    name: (photo) => photo.index,
    brightened: (photo) => -photo.change,
    darkened: (photo) => photo.change,
    clipped: (photo) => -photo.clipped,
    disagreement: (photo) => -(photo.disagreement?.after ?? 0),
  }[byId("order").value];
  const folded = (text) => text.normalize().toLowerCase();
  const wanted = folded(byId("search").value.trim());
  listed = run.photos
    .filter((photo) => folded(photo.name).includes(wanted))
    .filter((photo) => photo.concerns.length > 0 || !byId("only-concerns").checked)
    .sort((a, b) => rank(a) - rank(b));
  byId("grid").classList.toggle("single", byId("view").value !== "both");
  showInPages(byId("grid"), byId("photo-pages"), listed, 48, cardOf);
  if (listed.length === 0) byId("grid").append("No photo matches.");
}

byId("choices").oninput = byId("choices").onchange = (event) => {
  // Leaving the search box changes nothing, and must not replace the card that is being clicked.
  if (event.type === "input" || event.target.id !== "search") showGrid();
};
byId("choices").onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => openNeighbour(-1);
byId("next").onclick = () => openNeighbour(1);
byId("close").onclick = () => byId("detail").close();
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && byId("detail").open) openNeighbour(step);
};
showGrid();
