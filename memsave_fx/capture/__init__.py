"""From a model to an fx graph, by Dynamo or by symbolic tracing."""
