"use strict";

/** An image in a frame, which wheels and pinches zoom and which drags move. */
class Viewer {
  #pointers = new Map();

  constructor(frame) {
    this.frame = frame;
    frame.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(2 ** Math.max(-0.5, Math.min(0.5, -event.deltaY / 200)), this.#point(event));
    };
    frame.ondblclick = (event) => this.zoomBy(this.zoom > 1 ? 0 : 3, this.#point(event));
    frame.onpointerdown = (event) => {
      frame.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#point(event));
    };
    frame.onpointermove = (event) => this.#drag(event);
    frame.onpointerup = frame.onpointercancel = (event) => this.#pointers.delete(event.pointerId);
    new ResizeObserver(() => this.#draw()).observe(frame);
  }

  /** Show a new image whole, and call `onShown` once it is there. */
  show(src, onShown) {
    const image = Object.assign(new Image(), { id: "image", alt: "The image to label", src });
    Object.assign(this, { image, zoom: 1, shift: [0, 0] });
    image.onload = () => {
      if (image !== this.image) return;
      this.#draw();
      onShown();
    };
    this.frame.replaceChildren(image);
  }

  /** What lies at `point`, which counts from the frame's centre, stays there. */
  zoomBy(factor, point = [0, 0]) {
    const zoom = Math.max(1, Math.min(this.zoom * factor, Math.max(8, 4 / this.#fit())));
    this.shift = this.shift.map((old, i) => point[i] + ((old - point[i]) * zoom) / this.zoom);
    this.zoom = zoom;
    this.#draw();
  }

  #fit() {
    const { frame, image } = this;
    return Math.min(frame.clientWidth / image.naturalWidth, frame.clientHeight / image.naturalHeight);
  }

  #point({ clientX, clientY }) {
    const { x, y, width, height } = this.frame.getBoundingClientRect();
    return [clientX - x - width / 2, clientY - y - height / 2];
  }

  #drag(event) {
    const [from, to] = [this.#pointers.get(event.pointerId), this.#point(event)];
    if (!from) return;
    const other = [...this.#pointers.values()].find((point) => point !== from);
    this.#pointers.set(event.pointerId, to);
    if (other) {
      const apart = (point) => Math.hypot(point[0] - other[0], point[1] - other[1]) || 1;
      return this.zoomBy(apart(to) / apart(from), other);
    }
    this.shift = this.shift.map((old, i) => old + to[i] - from[i]);
    this.#draw();
  }

  #draw() {
    const { frame, image } = this;
    if (!image?.naturalWidth) return;
    const size = [image.naturalWidth, image.naturalHeight].map((n) => n * this.#fit() * this.zoom);
    const spare = [size[0] - frame.clientWidth, size[1] - frame.clientHeight].map((n) => n / 2);
    // No drag takes the image out of the frame.
    this.shift = spare.map((most, i) => (most > 0 ? Math.max(-most, Math.min(most, this.shift[i])) : 0));
    const [left, top, width, height] = [...spare.map((n, i) => this.shift[i] - n), ...size].map((n) => `${n}px`);
    Object.assign(image.style, { left, top, width, height });
  }
}
