"""Train and score on Apache Spark."""

from tocsin.spark.dataframes import fit, score

__all__ = ["fit", "score"]
