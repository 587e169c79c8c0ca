"""The code that draws a study's figures from its tables, for the PDFs and for `qsweep.plot`.

`figure_registry` lists the figures. Each figure is a `page_layout.Sheet`, a list of panels. The
other modules draw one kind of figure, or hold what figures share: colours, legends and marks.

These terms are used throughout. A group is the set of runs that share every setting but the sample
size n and the seed, and `groups` holds rows of the `thresholds` table, one for each group. A cell
is one group at one n, and `cells` holds rows of the `cells` table. A function that draws a panel
returns the legend entries (`style.Key`) that explain its kinds of mark.
"""
