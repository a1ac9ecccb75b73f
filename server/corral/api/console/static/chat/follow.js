// Keeping the newest text in view, until the reader scrolls up.

const UPWARDS = ["ArrowUp", "PageUp", "Home"];
const NEAR_PIXELS = 24;

/** The result is a function that takes up following again. */
export function followTheEnd(scroller, content) {
  let follows = true;
  let top = 0;

  scroller.onscroll = () => {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    // Content that shrinks also moves the view up, but leaves it at the end.
    if (scroller.scrollTop < top) follows &&= below < 1;
    if (scroller.scrollTop > top) follows ||= below < NEAR_PIXELS;
    top = scroller.scrollTop;
  };
  // A smooth scroll starts slowly, and the next line would cancel it before it had moved.
  const letGo = (upwards) => {
    if (upwards && scroller.scrollTop > 0) follows = false;
  };
  scroller.addEventListener("wheel", ({ deltaY }) => letGo(deltaY < 0), { passive: true });
  scroller.addEventListener("keydown", ({ key }) => letGo(UPWARDS.includes(key)));

  const observer = new ResizeObserver(() => {
    if (!follows) return;
    scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop; // So that this move does not pass for the reader's.
  });
  observer.observe(content);
  observer.observe(scroller);
  return () => (follows = true);
}
