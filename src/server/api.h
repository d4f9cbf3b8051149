// The HTTP APIs: their routes, and who may call them.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "server/admission.h"
#include "server/cache_salts.h"
#include "server/http/page_access.h"
#include "server/http/server.h"
#include "server/metrics.h"
#include "server/request_log.h"
#include "server/route.h"
#include "server/routes.h"

namespace nybble::server {

struct ApiOptions {
  std::vector<std::string> keys;  // none leaves the API open
  PageAccessOptions pages;
  AdmissionOptions admission;
  RequestLogOptions log;
  bool prefix_caching = true;  // whether the engine has it on
};

class Api : public HttpService {
 public:
  Api(Engine& engine, ServedModel model, ApiOptions options);

  HttpHeaders common_headers(const HttpRequest& request) override;
  void drain() override { draining_ = true; }
  void stop() override;
  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  Handling handle(const HttpRequest& request, Wake wake) override;
  void ended(const HttpOutcome& outcome) override;

 private:
  std::vector<Route> model_routes();
  std::vector<Route> operator_routes(Engine& engine);
  Handling generate(const HttpRequest& request, GenerationJob job, const Wake& wake);
  // One with that method if there is one, or else any with that path.
  const Route* find_route(std::string_view path, std::string_view method) const;
  size_t key_index(const HttpRequest& request) const;

  const ServedModel model_;
  const ApiOptions options_;
  const PageAccess pages_;
  const Metrics metrics_;
  Admission admission_;
  RequestLog log_;
  std::vector<Route> routes_;
  CacheSalts salts_;
  // For each key. Replies refer to these while they are written.
  std::deque<Processor> processors_;
  std::vector<ServedModel> models_;
  std::atomic<bool> draining_ = false;
};

}  // namespace nybble::server
