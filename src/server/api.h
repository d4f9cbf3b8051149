// The OpenAI-compatible API: its routes, who may call them, and how much may wait.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "server/generation.h"
#include "server/http.h"
#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

struct ApiOptions {
  std::vector<std::string> keys;  // none leaves the API open
  int max_unfinished = 4096;      // choices that wait or run
};

class Api : public HttpService {
 public:
  Api(Engine& engine, ServedModel model, ApiOptions options);

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  std::unique_ptr<Reply> handle(const HttpRequest& request, Wake wake) override;

 private:
  struct Route {
    std::string_view method;
    std::string_view path;
    // `body` is an empty object unless the method is POST.
    std::function<std::unique_ptr<Reply>(const Field& body, const Wake& wake)> serve;
    bool needs_key = true;
  };

  const Route* find_route(std::string_view path) const;
  void check_model_name(const Field& name) const;
  void check_health() const;
  std::unique_ptr<Reply> admit(GenerationJob generation, const Wake& wake);

  Engine& engine_;
  const ServedModel model_;
  const ApiOptions options_;
  std::vector<Route> routes_;
  std::mutex admission_;
};

}  // namespace nybble::server
