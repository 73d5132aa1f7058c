// What every part of the page builds with. Text only ever enters the page as text nodes, since
// file names and EXIF may hold anything.
const run = JSON.parse(document.getElementById("run").textContent);
run.photos.forEach((photo, index) => (photo.index = index));

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

// A name in a right-to-left script must not reorder the words around it.
const nameOf = (name) => element("bdi", {}, name);

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function signed(number) {
  const digits = Math.abs(number).toFixed(2);
  return Number(digits) === 0 ? digits : (number < 0 ? "\u2212" : "+") + digits;
}

// Only one page of a long list is ever in the document, which keeps thousands of photos quick.
function showInPages(list, controls, items, pageSize, render, page = 0) {
  const first = page * pageSize;
  const shown = items.slice(first, first + pageSize);
  list.replaceChildren(...shown.map(render));
  controls.replaceChildren();
  const pages = Math.ceil(items.length / pageSize);
  if (pages <= 1) return;

  const turnTo = (wanted) => {
    const focused = [...controls.children].indexOf(document.activeElement);
    showInPages(list, controls, items, pageSize, render, wanted);
    controls.children[focused]?.focus({ preventScroll: true });
    list.closest("section").scrollIntoView();
  };
  const button = (label, wanted) =>
    element("button", { disabled: wanted < 0 || wanted >= pages, onclick: () => turnTo(wanted) }, label);
  const ranges = Array.from({ length: pages }, (_, each) => {
    const last = Math.min((each + 1) * pageSize, items.length);
    return element("option", { selected: each === page }, `${count(each * pageSize + 1)} to ${count(last)}`);
  });
  const choice = element("select", { ariaLabel: "Page", onchange: () => turnTo(choice.selectedIndex) }, ...ranges);
  controls.append(button("Previous", page - 1), choice, `of ${count(items.length)}`, button("Next", page + 1));
}
