// A device's card: its memory and its models.

import { figure, h } from "../dom.js";
import { bytes } from "../format.js";

const KINDS = { gpu: "GPU", igpu: "Integrated GPU", accel: "Accelerator" };

export function deviceCard(device) {
  const { max_memory_size: total, free_memory_size: free, models } = device;
  const memory = total > 0 && [
    h("div.meter", { style: { "--share": 1 - free / total } }),
    h("p.figures", figure(bytes(total - free), "in use"), figure(bytes(free), "free")),
  ];
  const about = [KINDS[device.type], device.metadata.description].filter(Boolean).join(" · ");
  return h(
    "article.card.device",
    h("div", h("h3", device.device_name), h("p.detail", about)),
    memory,
    h(
      "ul.tags",
      { ariaLabel: "Its models" },
      models.map((name) => h("li", name)),
    ),
  );
}
