"""The paper's two claims, judged on each log and pooled. results/run.sh has the plan."""
