// A square with a row and a column for each photo, or for each few if there are many.
function showOverlapMap() {
  const map = byId("overlap-map");
  const photosInCell = Math.ceil(run.photos.length / 320);
  const side = Math.ceil(run.photos.length / photosInCell);
  const cellOf = (photo) => Math.floor(photo / photosInCell);
  const strongest = new Map(); // each cell's pair with the most points
  let most = 1;
  for (const [first, second, points] of run.overlaps) {
    for (const [row, column] of [[first, second], [second, first]]) {
      const cell = cellOf(row) * side + cellOf(column);
      if (points > (strongest.get(cell)?.points ?? 0)) strongest.set(cell, { row, column, points });
    }
    most = Math.max(most, points);
  }

  Object.assign(map, { width: side, height: side, hidden: false });
  map.style.maxWidth = `${Math.max(side * 32, 160)}px`;
  const pen = map.getContext("2d");
  pen.fillStyle = "#123a7a";
  for (const [cell, { points }] of strongest) {
    pen.globalAlpha = 0.15 + 0.85 * Math.sqrt(points / most);
    pen.fillRect(cell % side, Math.floor(cell / side), 1, 1);
  }

  const pairAt = ({ offsetX, offsetY }) =>
    strongest.get(Math.floor((offsetY / map.clientHeight) * side) * side + Math.floor((offsetX / map.clientWidth) * side));
  map.onpointermove = (event) => {
    const pair = pairAt(event);
    const name = (index) => nameOf(run.photos[index].name);
    byId("overlap-readout").replaceChildren(
      ...(pair ? [name(pair.row), " and ", name(pair.column), ` share ${counted(pair.points, "point")}.`] : []));
  };
  map.onclick = (event) => pairAt(event) && openPhoto(run.photos[pairAt(event).row]);

  const groups = new Set(run.photos.map((photo) => photo.group)).size;
  byId("overlap-note").append(
    "Photos run in order of name, across and down. A darker square means that two photos share more points. ",
    groups === 1 ? "They are all linked." : `They form ${count(groups)} groups that share none.`);
}

if (run.overlaps) {
  showOverlapMap();
} else {
  byId("overlap-note").append("This run used a calibration file, which does not record overlaps. The report of the fit has them.");
}
