"""Statistics on a study's tables: thresholds, their large-d limit, exponents and the summary.

A "group" is the runs that share every setting but the sample size n and the seed. A "cell" is the
runs of one group at one α = n/d. `runs`, `cells`, `thresholds`, `limits` and `certificates` are the
output tables of those names, whose columns docs/reference/outputs.md lists.
"The paper" is Sarao Mannelli,
Vanden-Eijnden and Zdeborová (NeurIPS 2020), and labels such as (A.16) refer to its appendix.
"""
