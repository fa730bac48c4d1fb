"use strict";
const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("content").textContent);
const total = page.images.length;
const storageKey = `pyvil-labels-${page.id}`;
const CANNOT_TELL = -1;

// `at` is the image on show, or `total` at the end. `history` has what each answer replaced.
const blank = () => ({ at: 0, answers: Array(total).fill(null), history: [] });
let state = blank();

function recall() {
  try {
    state = JSON.parse(localStorage.getItem(storageKey)) ?? state;
  } catch {
    byId("forgetful").hidden = false;
  }
}

function remember() {
  try {
    localStorage.setItem(storageKey, JSON.stringify(state));
  } catch {
    byId("forgetful").hidden = false;
  }
}

function answered() {
  return state.answers.filter((answer) => answer !== null).length;
}

function show() {
  const image = page.images[state.at];
  byId("image").hidden = !image;
  byId("finished").hidden = Boolean(image);
  if (image) byId("image").src = image.uri;
  byId("caption").textContent = image ? `Image ${state.at + 1}: ${image.name}` : "";
  byId("bar").value = answered();
  byId("count").textContent = `${answered()} of ${total} answered`;
  for (const button of byId("answers").children) {
    button.disabled = !image;
    button.setAttribute("aria-pressed", Number(button.dataset.answer) === state.answers[state.at]);
  }
  byId("back").disabled = state.at === 0;
  byId("next").disabled = state.at >= total - (answered() < total);
  byId("undo").disabled = !state.history.length;
}

function goTo(place) {
  state.at = place;
  remember();
  show();
}

function give(answer) {
  state.history.push([state.at, state.answers[state.at]]);
  state.answers[state.at] = answer;
  const open = [state.answers.indexOf(null, state.at), state.answers.indexOf(null), total];
  goTo(open.find((place) => place >= 0));
  if (state.at === total) byId("finish").focus();
}

function undo() {
  const [place, earlier] = state.history.pop();
  state.answers[place] = earlier;
  goTo(place);
}

function save() {
  const rows = page.images.map(({ cells: [name, drawn, image, patient] }, place) => {
    const answer = state.answers[place];
    const note = answer === CANNOT_TELL ? "can't tell" : "";
    return [name, page.labels[answer] ?? "", drawn, note, image, patient, page.run];
  });
  const quoted = (cell) => (/[",;\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [page.header, ...rows].map((row) => `${row.map(quoted).join(",")}\n`);
  // Excel reads the file as UTF-8 only if it begins with this mark.
  const mark = /[^\x00-\x7f]/.test(lines.join("")) ? "\ufeff" : "";
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([mark, ...lines], { type: "text/csv" }));
  link.download = `labels-${page.id}.csv`;
  link.click();
  byId("saved").textContent = `Saved ${answered()} of ${total} answers as ${link.download}.`;
}

for (const button of byId("answers").children) {
  button.onclick = () => give(Number(button.dataset.answer));
}
byId("back").onclick = () => goTo(state.at - 1);
byId("next").onclick = () => goTo(state.at + 1);
byId("undo").onclick = undo;
byId("clear").onclick = () => {
  if (confirm(`Forget all ${answered()} answers and start again?`)) {
    state = blank();
    goTo(0);
  }
};
byId("save").onclick = byId("finish").onclick = save;
for (const button of document.querySelectorAll(".example")) {
  button.onclick = () => {
    const { src, alt } = button.firstChild;
    Object.assign(byId("zoom").querySelector("img"), { src, alt });
    byId("zoom").querySelector("span").textContent = alt;
    byId("zoom").showModal();
  };
}

document.addEventListener("keydown", (event) => {
  // A key that is held down would label images that nobody has seen.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || byId("zoom").open) return;
  const key = event.key === "Backspace" ? "u" : event.key.toLowerCase();
  const button = [...document.querySelectorAll("[data-key]")].find((b) => b.dataset.key === key);
  if (button) {
    event.preventDefault();
    button.click();
  }
});

// The same page in a second tab must not write its older answers over these.
addEventListener("storage", () => {
  recall();
  show();
});
recall();
goTo(state.at);
