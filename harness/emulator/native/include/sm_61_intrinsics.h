#pragma once  // Generated code includes this for dp4a, which it never uses.
