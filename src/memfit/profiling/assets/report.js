"use strict";
// Names come from the model, so they only ever go into textContent.
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 50;

function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  if (power === 0) return `${count} B`;
  return `${(count / 1024 ** power).toFixed(power > 2 ? 2 : 1)} ${"KMGT"[power - 1]}iB`;
}

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// `columns` maps each heading to the function that formats its numbers, or to null for text.
function sortableTable(section, columns, draw, sortedBy) {
  const table = section.querySelector("table");
  const head = table.createTHead().insertRow();
  const body = table.createTBody();
  const formats = Object.values(columns);
  const names = new Intl.Collator(undefined, { numeric: true });
  let column = sortedBy;
  let sign = -1;

  function compare(one, other) {
    if (column === null) return 0;
    const [a, b] = [one[column], other[column]];
    return sign * (formats[column] ? a - b : names.compare(a, b));
  }

  function addRow(cells) {
    const row = body.insertRow();
    cells.forEach((cell, place) => {
      const format = formats[place];
      add(row, "td", format ? { textContent: format(cell), className: "number" } : { textContent: cell });
    });
    return row;
  }

  function redraw() {
    for (const cell of head.cells) {
      cell.ariaSort = cell.cellIndex !== column ? null : sign > 0 ? "ascending" : "descending";
    }
    body.replaceChildren();
    draw(addRow, compare);
  }

  Object.keys(columns).forEach((heading, place) => {
    const cell = add(head, "th", { className: formats[place] ? "number" : "" });
    add(cell, "button", { textContent: heading });
    cell.onclick = () => {
      sign = place === column ? -sign : formats[place] ? -1 : 1;
      column = place;
      redraw();
    };
  });
  redraw();
  return redraw;
}

function showModules(section) {
  const nodes = data.modules.map((row) => ({ ...row, children: [], open: false }));
  for (const node of nodes.slice(1)) nodes[node.parent].children.push(node);
  // Open level after level, for as long as that makes a short list.
  for (let level = [nodes[0]], shown = 0; level.length; ) {
    const next = level.flatMap((node) => node.children);
    if (shown > 1 && shown + next.length > PAGE) break;
    for (const node of level) node.open = true;
    shown += next.length;
    level = next;
  }
  const columns = {
    module: null, type: null, parameters: bytes, saves: bytes, optimized: bytes, peak: bytes,
    "what, for which gradient": null,
  };
  const redraw = sortableTable(section, columns, (addRow, compare) => {
    (function visit(node, depth) {
      const cell = addRow(node.cells).cells[0];
      const toggle = add(cell, node.children.length ? "button" : "span", { className: "toggle" });
      cell.prepend(toggle);
      cell.style.paddingLeft = `${8 + 16 * depth}px`;
      if (!node.children.length) return;
      Object.assign(toggle, { ariaExpanded: node.open, ariaLabel: "Show submodules" });
      toggle.onclick = () => {
        node.open = !node.open;
        redraw();
      };
      const children = node.open ? [...node.children] : [];
      children.sort((a, b) => compare(a.cells, b.cells)).forEach((child) => visit(child, depth + 1));
    })(nodes[0], 0);
  }, null);
}

function showSaved(section) {
  const [filter, more] = [section.querySelector("input"), section.querySelector(".more")];
  const columns = {
    module: null, op: null, tensor: null, shape: null, times: String, bytes,
    "for the gradient of": null, fate: null,
  };
  let limit = PAGE;
  const redraw = sortableTable(section, columns, (addRow, compare) => {
    const wanted = filter.value.toLowerCase();
    const rows = data.saved.filter((row) => row.join(" ").toLowerCase().includes(wanted));
    rows.sort(compare).slice(0, limit).forEach(addRow);
    more.hidden = rows.length <= limit;
    more.textContent = `Show more (${rows.length - limit} left)`;
  }, Object.keys(columns).indexOf("bytes"));
  filter.oninput = redraw;
  more.onclick = () => {
    limit *= 4;
    redraw();
  };
}

function followPointer(figure, place) {
  const [entries, [left, right]] = [data.timelines[place], data.axes];
  const chart = figure.querySelector("svg");
  chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    const share = ((event.clientX - box.left) / box.width - left) / (right - left);
    const entry = entries[Math.floor(share * entries.length)];
    if (!entry) return;
    const [phase, module, op, size] = entry;
    const parts = [bytes(size), phase, module, op].filter(Boolean);
    figure.querySelector("figcaption").textContent = parts.join(" \u00b7 ");
  };
}

function copyOnClick(button) {
  const code = button.closest("tr").querySelector("code");
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    // A notebook's frame may be denied the clipboard.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    button.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
  };
}

showModules(document.getElementById("modules"));
document.querySelectorAll("#saved").forEach(showSaved);
document.querySelectorAll("#timeline figure").forEach(followPointer);
document.querySelectorAll(".copy").forEach(copyOnClick);
