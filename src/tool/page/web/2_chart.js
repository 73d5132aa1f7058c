// A line chart. Each series is one path, however many photos it has.
function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

// Round numbers from `low` to `high`, at most about `most` of them.
function ticksBetween(low, high, most, leastStep = 0) {
  const rough = Math.max((high - low) / most, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough);
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, each) => Number(((first + each) * step).toPrecision(12)));
}

// A series has a label, a colour and `values`, evenly spaced over `across`; null is a gap.
// `describe` and `choose` take the index of the value under the pointer.
function chart({ title, acrossLabel, across, upward, series, isCounted = false, describe, choose }) {
  const height = 210, left = 44, right = 14, top = 8, bottom = 38;
  const last = series[0].values.length - 1;
  const picture = svgElement("svg", { height, role: "img", "aria-label": title });
  const readout = element("p", { className: "readout" });
  const innerWidth = () => picture.clientWidth - left - right;
  const xOfShare = (share) => left + share * innerWidth();
  const xOfIndex = (index) => xOfShare(last === 0 ? 0.5 : index / last);
  const yOf = (value) => top + ((upward[1] - value) / (upward[1] - upward[0])) * (height - top - bottom);
  const label = (x, y, anchor, text) => svgElement("text", { x, y, "text-anchor": anchor }, text);

  function pathOf({ values, colour, isDots }) {
    const steps = values.map((value, index) => {
      if (value === null) return "";
      const starts = isDots || index === 0 || values[index - 1] === null;
      return `${starts ? "M" : "L"}${xOfIndex(index).toFixed(1)} ${yOf(value).toFixed(1)}${starts ? "h0" : ""}`;
    });
    const path = svgElement("path", { d: steps.join(""), class: isDots && last < 300 ? "dots" : "" });
    path.style.color = `var(--${colour})`;
    return path;
  }

  function draw() {
    const rules = ticksBetween(...upward, 5).flatMap((value) => [
      svgElement("line", { class: "rule", x1: left, x2: xOfShare(1), y1: yOf(value), y2: yOf(value) }),
      label(left - 6, yOf(value) + 4, "end", value),
    ]);
    const span = across[1] - across[0];
    const marks = ticksBetween(...across, Math.max(2, innerWidth() / 90), isCounted ? 1 : 0).map((value) =>
      label(xOfShare(span === 0 ? 0.5 : (value - across[0]) / span), height - 22, "middle", value));
    picture.replaceChildren(...rules, ...marks, label(xOfShare(0.5), height - 4, "middle", acrossLabel),
                            ...series.map(pathOf));
  }

  function indexAt(event) {
    const share = (event.clientX - picture.getBoundingClientRect().left - left) / innerWidth();
    return Math.round(Math.min(Math.max(share, 0), 1) * last);
  }
  picture.onpointermove = (event) => readout.replaceChildren(...describe(indexAt(event)));
  if (choose) {
    picture.onclick = (event) => choose(indexAt(event));
    picture.style.cursor = "pointer";
  }

  const legend = series.filter((each) => each.label).map((each) => {
    const key = element("span", {}, each.label);
    key.style.color = `var(--${each.colour})`;
    return key;
  });
  const whole = element("div", { className: "chart" }, element("h3", {}, title),
                        element("div", { className: "legend" }, ...legend), picture, readout);
  new ResizeObserver(() => picture.isConnected && draw()).observe(whole);
  return whole;
}
