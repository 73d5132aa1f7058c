// Exposure and colour along the sequence, and each camera's curves.
function sequenceChart(title, leastRange, series) {
  const present = series
    .map((each) => ({ ...each, values: run.photos.map((photo) => photo[each.key]) }))
    .filter((each) => each.values.some((value) => value !== null));
  const all = present.flatMap((each) => each.values);
  const low = all.reduce((a, b) => Math.min(a, b), -leastRange);
  const high = all.reduce((a, b) => Math.max(a, b), leastRange);
  const margin = (high - low) / 20;
  const describe = (index) => [
    nameOf(run.photos[index].name),
    ...present.filter((each) => each.values[index] !== null)
      .map((each) => ` \u00B7 ${each.label}: ${signed(each.values[index])}`),
  ];
  return chart({
    title, series: present, describe, acrossLabel: "Photo", across: [1, run.photos.length], isCounted: true,
    upward: [low - margin, high + margin], choose: (index) => openPhoto(run.photos[index]),
  });
}

function curveChart(title, acrossLabel, channels) {
  const isShared = channels.every((values) => values.join() === channels[0].join());
  const series = isShared
    ? [{ colour: "ink", values: channels[0] }]
    : ["red", "green", "blue"].map((colour, channel) => ({ colour, values: channels[channel] }));
  const describe = (index) => {
    const values = series.map((each) => each.values[index].toFixed(2));
    return [`At ${(index / (channels[0].length - 1)).toFixed(2)}: ${values.join(", ")}`];
  };
  return chart({ title, acrossLabel, series, describe, across: [0, 1], upward: [0, 1] });
}

function cameraOf(camera) {
  const corner = camera.vignetting[1].at(-1);
  return element("article", {},
    element("h3", {}, nameOf(camera.name)),
    element("p", { className: "quiet" },
            `${counted(camera.photos, "photo")}. A corner gets ${Math.round(100 * corner)}% of the light.`),
    element("div", { className: "camera" },
            curveChart("Vignetting: share of the light", "From the centre to the darkest corner", camera.vignetting),
            curveChart("Response: pixel value", "Light, where 1 becomes white", camera.response)));
}

byId("exposure-chart").append(sequenceChart("Exposure, in stops", 0.5, [
  { key: "exposure", label: "Fitted", colour: "ink" },
  { key: "tagged", label: "By EXIF", colour: "concern", isDots: true },
]));
byId("colour-chart").append(sequenceChart("Colour of a grey, in stops beside green", 0.1, [
  { key: "red", label: "Red", colour: "red" },
  { key: "blue", label: "Blue", colour: "blue" },
]));
showInPages(byId("camera-list"), byId("camera-pages"), run.cameras, 4, cameraOf);
