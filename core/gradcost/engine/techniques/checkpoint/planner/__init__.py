"""Choose what to drop. Nothing here touches a model: it works on a graph of sizes and costs."""
