// Adds hovering to the picture in the output before `element`. pages.py describes `maps`.
function (element, maps) {
  const hint = element.querySelector(".wb-hint") ?? element.appendChild(document.createElement("div"));
  Object.assign(hint, { className: "wb-hint", maps });
  hint.textContent = maps.length ? "Point at an element to see its thread, and that thread's other elements." : "";
  if (document.querySelector(".wb-overlay")) return;

  // A notebook that is opened again has lost its controls, and JupyterLab would show an error in their place.
  const lostControls = ".jp-OutputArea:has(.wb-hint) .jp-OutputArea-output.lm-Panel:not(:has(*))";
  document.head.appendChild(document.createElement("style")).textContent = `
    .wb-hint, ${lostControls}::after { font: 12px sans-serif; color: #888 }
    ${lostControls} { visibility: hidden; font-size: 0 }
    ${lostControls}::after { visibility: visible; content: "Run this cell to get its controls back." }
    .wb-overlay * { position: fixed; z-index: 10000; pointer-events: none }
    .wb-outline { outline: 2px solid #000 }
    .wb-tip { padding: 3px 7px; white-space: pre; font: 12px/1.4 sans-serif; color: #fff; background: #222 }`;
  const overlay = document.body.appendChild(document.createElement("div"));
  overlay.className = "wb-overlay";

  function add(className, pixels) {
    const part = overlay.appendChild(document.createElement("div"));
    part.className = className;
    for (const [name, value] of Object.entries(pixels)) part.style[name] = `${value}px`;
    return part;
  }

  // Each map's patches, as rectangles in the window.
  function placed(maps, image) {
    return maps.flatMap(({ box, window: [x0, y0, columns, rows], patches }) => {
      const across = (box[2] * image.width) / columns, down = (box[3] * image.height) / rows;
      return patches.map(([top, left, height, width, thread, tip]) => ({
        thread,
        tip,
        place: {
          left: image.left + box[0] * image.width + (left - x0) * across,
          top: image.top + box[1] * image.height + (top - y0) * down,
          width: Math.min(width, x0 + columns - left) * across,
          height: Math.min(height, y0 + rows - top) * down,
        },
      }));
    });
  }

  document.addEventListener("scroll", () => overlay.replaceChildren(), true);
  document.addEventListener("mousemove", ({ target, clientX: x, clientY: y }) => {
    overlay.replaceChildren();
    const next = target.tagName === "IMG" && target.closest(".jp-OutputArea-child")?.nextElementSibling;
    const patches = next ? placed(next.querySelector(".wb-hint")?.maps ?? [], target.getBoundingClientRect()) : [];
    const found = patches.find(({ place: p }) => x >= p.left && x < p.left + p.width && y >= p.top && y < p.top + p.height);
    if (!found) return;
    for (const { thread, place } of patches) if (thread === found.thread) add("wb-outline", place);
    const tip = add("wb-tip", {});
    tip.textContent = found.tip;
    const above = y - tip.offsetHeight - 12;
    tip.style.left = `${Math.max(Math.min(x + 8, innerWidth - tip.offsetWidth - 4), 0)}px`;
    tip.style.top = `${above < 0 ? y + 20 : above}px`;
  });
}
