const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("content").textContent);
// Each image is asked each question in turn, and a place is one such asking.
const asked = page.questions.length;
const total = page.images.length * asked;
const imageAt = (place) => page.images[Math.floor(place / asked)];
const questionAt = (place) => page.questions[place % asked];
const numberOf = (place) => Math.floor(place / asked) + 1;
const nameOf = (place) => [numberOf(place), questionAt(place)].filter(Boolean).join(", ");
const storageKey = `pyvil-labels-${page.id}`;
const viewer = new Viewer(byId("viewer"));
const answerButtons = [...byId("answers").children];
const CANNOT_TELL = -1;
// Nobody judges an image sooner. An answer within this time is a double tap, or a slip.
const LOOK_MS = 400;

// `at` is the place on show, or `total` at the end. `history` has what each answer replaced, and
// `saved` the answers in the last file. `person` tells that file from those of other people.
const blank = () => ({
  at: 0,
  answers: Array(total).fill(null),
  saved: Array(total).fill(null),
  history: [],
  person: Math.random().toString(36).slice(2, 7),
});
let state = blank();
let isSeen = false;
let looking;

function recall() {
  try {
    state = { ...state, ...JSON.parse(localStorage.getItem(storageKey)) };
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

const answered = () => state.answers.filter((answer) => answer !== null).length;
const unsaved = () => state.answers.filter((answer, place) => answer !== state.saved[place]).length;
const fileName = () => `labels-${page.id}-${state.person}.csv`;
const wording = (answer) => (answer === null ? "no answer" : answerButtons.at(answer).lastChild.textContent);

function setSeen(value) {
  clearTimeout(looking);
  isSeen = value;
  for (const button of answerButtons) button.setAttribute("aria-disabled", !value);
}

function allowTimeToLook() {
  setSeen(false);
  if (viewer.image?.naturalWidth) looking = setTimeout(setSeen, LOOK_MS, true);
}

function showImage() {
  const image = imageAt(state.at);
  byId("viewer").hidden = byId("zoom-in").disabled = byId("zoom-out").disabled = !image;
  byId("finished").hidden = Boolean(image);
  setSeen(false);
  if (image && asked > 1 && viewer.image?.complete && viewer.image.src === image.uri) allowTimeToLook();
  else if (image) viewer.show(image.uri, allowTimeToLook);
  if (questionAt(state.at)) byId("question").textContent = image ? `Does it show ${questionAt(state.at)}?` : "";
  document.querySelectorAll(".examples").forEach((own, index) => (own.hidden = index !== state.at % asked));
  showAnswers();
}

function showAnswers() {
  const [last] = state.history.at(-1) ?? [];
  byId("caption").textContent = state.at < total ? `Image ${numberOf(state.at)} of ${page.images.length}` : "";
  byId("last").textContent = last === undefined ? "" : `Image ${nameOf(last)} was: ${wording(state.answers[last])}`;
  byId("bar").value = answered();
  byId("count").textContent = `${answered()} of ${total} answered`;
  for (const button of answerButtons) {
    button.disabled = state.at === total;
    button.setAttribute("aria-pressed", Number(button.dataset.answer) === state.answers[state.at]);
  }
  byId("back").disabled = state.at === 0;
  byId("next").disabled = state.at >= total - (answered() < total);
  byId("undo").disabled = !state.history.length;
  byId("saved").classList.toggle("unsaved", unsaved() > 0);
  byId("saved").textContent = savingStatus();
}

function savingStatus() {
  if (unsaved()) return `${unsaved()} unsaved answer${unsaved() > 1 ? "s" : ""}. Save before you send the file.`;
  if (answered()) return `Saved ${answered()} of ${total} answers as ${fileName()}.`;
  return "Your answers stay in this browser until you save them as a file.";
}

function showOverview() {
  const wanted = byId("filter").value;
  const tiles = state.answers.flatMap((answer, place) => {
    if (wanted !== "all" && wanted !== String(answer)) return [];
    const tile = document.createElement("button");
    const picture = Object.assign(new Image(), { loading: "lazy", alt: "", src: imageAt(place).uri });
    tile.append(picture, `${nameOf(place)}: ${wording(answer)}`);
    tile.classList.toggle("open", answer === null);
    tile.setAttribute("aria-current", place === state.at);
    tile.onclick = () => {
      byId("overview").close("moved");
      goTo(place);
    };
    return [tile];
  });
  byId("tiles").replaceChildren(...(tiles.length ? tiles : ["None."]));
}

function goTo(place) {
  state.at = place;
  remember();
  showImage();
}

function give(answer) {
  if (!isSeen) return;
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
  const rows = page.images.map(({ cells: [name, drawn, image, patient] }, index) => {
    const answers = state.answers.slice(index * asked, (index + 1) * asked);
    const note = answers.every((answer) => answer === CANNOT_TELL) ? page.cannot_tell : "";
    return [name, ...answers.map((answer) => page.labels[answer] ?? ""), drawn, note, image, patient, page.run];
  });
  const quoted = (cell) => (/[",;\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [page.header, ...rows].map((row) => `${row.map(quoted).join(",")}\n`);
  // Excel reads the file as UTF-8 only if it begins with this mark.
  const mark = /[^\x00-\x7f]/.test(lines.join("")) ? "\ufeff" : "";
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([mark, ...lines], { type: "text/csv" }));
  link.download = fileName();
  link.click();
  state.saved = [...state.answers];
  remember();
  showAnswers();
}

/** A Latin letter or a digit is itself. Any other key is the one in its place on a US keyboard. */
function keyOf({ key, code }) {
  if (/^([a-z0-9]|ArrowLeft|ArrowRight)$/i.test(key)) return key.toLowerCase();
  return key === "Backspace" ? "u" : /^(?:Key|Digit)(.)$/.exec(code)?.[1].toLowerCase();
}

for (const button of answerButtons) button.onclick = () => give(Number(button.dataset.answer));
byId("back").onclick = () => goTo(state.at - 1);
byId("next").onclick = () => goTo(state.at + 1);
byId("undo").onclick = undo;
byId("save").onclick = byId("finish").onclick = save;
byId("zoom-in").onclick = () => viewer.zoomBy(2);
byId("zoom-out").onclick = () => viewer.zoomBy(0.5);
byId("filter").onchange = showOverview;
byId("review").onclick = () => {
  showOverview();
  byId("overview").showModal();
  byId("tiles").querySelector("[aria-current=true]")?.scrollIntoView({ block: "center" });
};
byId("clear").onclick = () => {
  if (confirm(`Forget all ${answered()} answers, of which ${unsaved()} are unsaved, and start again?`)) {
    state = blank();
    byId("overview").close("moved");
    goTo(0);
  }
};
for (const button of document.querySelectorAll(".example")) {
  button.onclick = () => {
    const { src, alt } = button.firstChild;
    Object.assign(byId("example").querySelector("img"), { src, alt });
    byId("example").querySelector("span").textContent = alt;
    byId("example").showModal();
  };
}
for (const dialog of document.querySelectorAll("dialog")) {
  // The event comes late. After a move, the new image's own time to look has begun already.
  dialog.onclose = () => {
    if (dialog.returnValue !== "moved") allowTimeToLook();
    dialog.returnValue = "";
  };
}

// A button that a click had left in focus would be pressed again by Space or Enter.
document.querySelector("main").onmousedown = (event) => {
  event.preventDefault();
  document.activeElement.blur();
};

document.onkeydown = (event) => {
  // A key that is held down would label images that nobody has seen.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (document.querySelector("dialog[open]")) return;
  const key = keyOf(event);
  const button = [...document.querySelectorAll("[data-key]")].find((b) => b.dataset.key === key);
  if (!button) return;
  event.preventDefault();
  if (key === "z" && event.shiftKey) byId("zoom-out").click();
  else button.click();
};

addEventListener("beforeunload", (event) => {
  if (unsaved() && !byId("forgetful").hidden) event.preventDefault();
});
// The same page in a second tab must not write its older answers over these.
addEventListener("storage", ({ key }) => {
  if (key !== storageKey) return;
  recall();
  showImage();
});
recall();
goTo(state.at);
