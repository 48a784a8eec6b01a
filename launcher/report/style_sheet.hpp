// The page's look, in light and dark. Marks differ in shape as well as in colour.
#pragma once

#include <string_view>

namespace idistrun::report {

inline constexpr std::string_view style_sheet = R"css(
:root { color-scheme: light dark; --page: #fff; --panel: #f5f7f9; --ink: #1c2128; --faint: #59636e; --rule: #d8dee4;
  --run: #a6c8f0; --world: #2f6fc4; --down: #f2b035; --bad: #cf222e; --good: #1a7f37; --hang: #9a5b00; --lost: #8250df }
@media (prefers-color-scheme: dark) {
  :root { --page: #0f1318; --panel: #191f27; --ink: #e3e8ee; --faint: #9aa5b1; --rule: #323b46;
    --run: #2c5183; --world: #6aa6f2; --down: #d99a26; --bad: #ff7b72; --good: #56d364; --hang: #f0c050;
    --lost: #c9a2ff }
}
* { box-sizing: border-box; print-color-adjust: exact }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif }
main { max-width: 76rem; margin: auto; padding: 1.5rem 1.5rem 3rem }
h1 { margin: 0; color: var(--faint); font-size: .85rem; font-weight: 400 }
h2 { margin: .2rem 0 0; font-size: 1.6rem; overflow-wrap: anywhere }
h3 { margin: 2rem 0 .5rem; font-size: 1.05rem }
nav h2 { margin-bottom: .6rem }
nav ~ section { margin-top: 3rem; padding-top: 1.5rem; border-top: 2px solid var(--rule) }
a { color: var(--world) }
small, .hint { color: var(--faint); font-size: .85rem; font-weight: 400 }
.hint { margin: .2rem 0 .6rem; overflow-wrap: anywhere }
pre, samp { display: block; margin: 0; font: .82rem/1.5 ui-monospace, monospace; white-space: pre-wrap;
  overflow-wrap: anywhere }
summary { cursor: pointer }
summary samp { display: inline }
details pre { color: var(--faint) }

.good { --tone: var(--good) } .bad { --tone: var(--bad) } .halted { --tone: var(--hang) } .open { --tone: var(--faint) }
.badge { padding: .1rem .6rem; border: 1px solid; border-radius: 1rem; color: var(--tone); font-size: .85rem;
  font-weight: 600; white-space: nowrap; vertical-align: middle }
.verdict { max-height: 30rem; margin: 1rem 0; padding: .8rem 1rem; overflow: auto; background: var(--panel);
  border-left: 4px solid var(--tone) }
.verdict p { margin: 0 }
.figures { display: flex; flex-wrap: wrap; gap: .8rem 2.5rem; margin: 1.2rem 0 }
dt { color: var(--faint); font-size: .85rem }
dd { margin: 0; font-size: 1.35rem; font-weight: 600 }
.notes { max-height: 12rem; margin: .8rem 0; padding: .5rem .8rem .5rem 1.8rem; overflow: auto;
  border: 1px dashed var(--hang); font-size: .85rem; overflow-wrap: anywhere }

.long { max-height: 34rem }
.timeline, .rows { overflow: auto; border: 1px solid var(--rule); border-radius: 6px }
.timeline { max-height: 42rem; padding-bottom: .5rem; font-size: .8rem }
.timeline p { margin: .5rem .7rem 0; color: var(--faint) }
.head { position: sticky; top: 0; z-index: 2; margin-bottom: .4rem; padding: .4rem 0 .5rem; background: var(--panel);
  border-bottom: 1px solid var(--rule) }
.lane { display: flex; align-items: center; height: 22px; padding-right: 1rem }
.node:hover { background: var(--panel) }
.name { flex: 0 0 9.5rem; padding: 0 .7rem; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.head .name, .absent { color: var(--faint) }
.track { position: relative; flex: 1; height: 100% }
.track > * { position: absolute }
.axis .track span { bottom: 0; padding: 0 0 2px 4px; border-left: 1px solid var(--faint); color: var(--faint);
  white-space: nowrap }
.absent { top: 2px; font-style: italic }
.run { background: var(--run) }
.down { background: var(--down) }
.idle { background: var(--faint) }
.unknown { background: repeating-linear-gradient(135deg, var(--run) 0 3px, transparent 3px 6px) }
.node .run, .node .unknown { top: 4px; height: 14px; min-width: 1px }
.node .run { box-shadow: inset -1px 0 var(--page) }
.node .idle { top: 10px; height: 2px; opacity: .5 }
.world { height: 38px; margin-top: 3px }
.world .track > * { bottom: 0; height: 100% }
.world .run { display: flex; align-items: center; justify-content: center; overflow: hidden; background: var(--world);
  color: var(--page); box-shadow: 1px 0 var(--world); text-decoration: none; white-space: nowrap }
.world .last { background: var(--down); opacity: .4 }
.world .down { z-index: 1; min-width: 2px; min-height: 1px }
.crowded { height: 17px }

.mark { --size: 12px; display: inline-block; width: var(--size); height: var(--size); background: var(--faint) }
.track .mark { top: 50%; z-index: 1; transform: translate(-50%, -50%) }
.crowded .mark { --size: 8px }
.failure { background: var(--bad); clip-path: polygon(20% 0, 50% 30%, 80% 0, 100% 20%, 70% 50%, 100% 80%, 80% 100%,
  50% 70%, 20% 100%, 0 80%, 30% 50%, 0 20%) }
.hang { background: var(--hang); clip-path: polygon(50% 0, 100% 100%, 0 100%) }
.warned { clip-path: polygon(evenodd, 50% 0, 100% 100%, 0 100%, 50% 0, 50% 38%, 27% 84%, 73% 84%, 50% 38%) }
.lost { background: var(--lost); clip-path: polygon(50% 0, 100% 50%, 50% 100%, 0 50%) }
.left { clip-path: polygon(0 0, 100% 0, 50% 100%) }
.joined { background: var(--good); clip-path: polygon(36% 0, 64% 0, 64% 36%, 100% 36%, 100% 64%, 64% 64%, 64% 100%,
  36% 100%, 36% 64%, 0 64%, 0 36%, 36% 36%) }
.stop { clip-path: inset(1px) }
.other { border-radius: 50% }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; margin: .5rem 0; color: var(--faint); font-size: .8rem }
.label { white-space: nowrap }
.label i { margin-right: .4rem; vertical-align: -1px }
.key { display: inline-block; width: 18px; height: 12px }
.key.idle { height: 2px; opacity: .5; vertical-align: middle }

table { width: 100%; border-spacing: 0; font-size: .88rem; font-variant-numeric: tabular-nums }
th, td { padding: .4rem .7rem; text-align: left; vertical-align: baseline; white-space: nowrap }
thead th { position: sticky; top: 0; z-index: 1; background: var(--panel); color: var(--faint); font-weight: 400 }
tbody tr > * { border-top: 1px solid var(--rule) }
tbody th { font-weight: 600 }
.wide { width: 100%; white-space: normal }
.host { max-width: 20rem; overflow: hidden; text-overflow: ellipsis }
.share { display: block; height: 10px; min-width: 1px; background: var(--down) }
tr { scroll-margin-top: 5rem }
tr:target { background: var(--panel); box-shadow: inset 4px 0 var(--world) }

@media (max-width: 44rem) {
  main { padding: 1rem .7rem 2rem }
  .figures { gap: .6rem 1.6rem }
  .lane { display: block; height: auto; margin: 0; padding: 0 .7rem }
  .name { display: block; padding: 0; font-size: .72rem; line-height: 1.1 }
  .track { height: 22px }
  .world .track { height: 30px; margin: 2px 0 }
  .crowded .track { height: 12px }
  .axis .track span:nth-child(even), .world .run span, thead, td:empty { display: none }
  table, tbody { display: block }
  tbody tr { display: flex; flex-wrap: wrap; gap: .1rem .8rem; padding: .5rem .7rem }
  tbody tr + tr { border-top: 1px solid var(--rule) }
  tbody tr > * { padding: 0; border: 0 }
  td[data-name]::before { content: attr(data-name) " "; color: var(--faint) }
}
@media print { .timeline, .long, .verdict, .notes { max-height: none } }
)css";

}  // namespace idistrun::report
