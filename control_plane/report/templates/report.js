for (const plot of document.querySelectorAll(".plot")) {
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  // On a touch screen, a drag must scroll the page and not zoom the chart.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  // The mode bar has a button that uploads the chart.
  Plotly.newPlot(plot, data, layout, { responsive: true, displayModeBar: false });
}
